//! Opens a tokenizer as transformers' `AutoTokenizer` does, for which `tokenizer.json` is only the start: the files
//! beside it add tokens, and name a class that may have its own rules. All of that is then written into one
//! `tokenizer.json`, which checkpoints and prepared folders keep.

mod added;
mod classes;
mod settings;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Once;

use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{ModelWrapper, Tokenizer};

use self::classes::Class;
pub(crate) use self::classes::{QWEN2_PATTERN, QWEN3_5_PATTERN};
pub(super) use self::settings::{Settings, TOKENIZER_CONFIG_FILE};
use crate::console::note;
use crate::encoding::without_byte_order_mark;
use crate::error::{FileContext, Result, bad_input};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
/// Together they stand for a [`TOKENIZER_FILE`].
pub(crate) const VOCABULARY_FILES: [&str; 2] = ["vocab.json", "merges.txt"];

/// How much of what lies beside a `tokenizer.json` decides its ids.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// Nothing: a model was saved with it, and must read as it did in training.
    File,
    AddedTokens,
    /// The class too.
    Folder,
}

pub(super) struct Opened {
    pub model: Tokenizer,
    /// The `tokenizer.json` that gives `model` by itself.
    pub json: Vec<u8>,
    /// The file as it was read, if that is not `json`.
    pub original: Option<Vec<u8>>,
    pub settings: Settings,
}

/// `path` is the `tokenizer.json`, which a folder may lack.
pub(super) fn open(path: &Path, scope: Scope) -> Result<Opened> {
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut settings = Settings::read(folder)?;
    let (mut model, file) = if path.exists() {
        let file = without_byte_order_mark(&fs::read(path).reading(path)?, path)?.to_vec();
        let model = Tokenizer::from_bytes(&file);
        (model.map_err(|cause| bad_input!("{} is not a tokenizer.json: {cause}", path.display()))?, Some(file))
    } else {
        (from_vocabulary(folder, &settings)?, None)
    };
    // Many files carry the truncation and padding of their last use, which would cut documents silently.
    model.with_padding(None).with_truncation(None).reading(path)?;

    let unusable = |cause| bad_input!("the tokenizer in {}: {cause}", folder.display());
    let class = Class::of(&settings).filter(|class| scope == Scope::Folder && class.suits(&model));
    let source = file.is_some().then_some(path);
    let is_changed = scope != Scope::File && complete(&mut model, &mut settings, class, source).map_err(unusable)?;
    // The config is saved without the model's, and must not then lead to a class that was passed over here.
    let is_passed_over = settings.class_name().and_then(Class::named).is_some_and(|named| class != Some(named));
    if is_changed || is_passed_over && scope != Scope::File {
        settings.leave_all_to_the_file();
    }
    Ok(match file {
        Some(json) if !is_changed => Opened { model, json, original: None, settings },
        original => Opened { json: model.to_string(false).map_err(unusable)?.into_bytes(), model, original, settings },
    })
}

/// Applies the settings to `model`, which was read from `file` if there is one. Gives whether that changed it.
fn complete(
    model: &mut Tokenizer,
    settings: &mut Settings,
    class: Option<Class>,
    file: Option<&Path>,
) -> tokenizers::Result<bool> {
    if settings.flag("split_special_tokens") == Some(true) {
        return Err(
            format!("`split_special_tokens` in its {TOKENIZER_CONFIG_FILE} is not supported; set it to false").into()
        );
    }
    let added_tokens = |model: &Tokenizer| BTreeMap::from_iter(model.get_added_tokens_decoder());
    let rules_before = rules(model)?;
    let tokens_before = added_tokens(model);

    let listed = added::listed(model, settings)?;
    class.iter().try_for_each(|class| class.rebuild(model, settings))?;
    added::add(model, listed, settings, class)?;
    if class == Some(Class::Llama) && model.token_to_id("<s>").is_some() {
        settings.config.entry("bos_token").or_insert("<s>".into());
    }
    // Beside a tokenizer.json, transformers leaves the start token to that file.
    if file.is_none() && settings.flag("add_bos_token") == Some(true) {
        let default = class.and_then(|class| class.default_tokens().iter().find(|(name, _)| *name == "bos_token"));
        let start = settings.token("bos_token").or(default.map(|(_, text)| *text));
        start.into_iter().try_for_each(|start| start_with(model, start))?;
    }

    let has_other_rules = rules(model)? != rules_before;
    if let Some(file) = file.filter(|_| has_other_rules) {
        static NOTED: Once = Once::new();
        let file = file.display();
        NOTED.call_once(|| {
            note!("text is split as transformers does it, which differs from {file}; to train with that, set `data.tokenizer`")
        });
    }
    Ok(file.is_none() || has_other_rules || added_tokens(model) != tokens_before)
}

/// All but the tokens that decides a text's ids.
fn rules(model: &Tokenizer) -> tokenizers::Result<Value> {
    let splitting =
        json!(model.get_pre_tokenizer()).to_string().replace("\"trim_offsets\":false", "\"trim_offsets\":true");
    let merging = match model.get_model() {
        ModelWrapper::BPE(bpe) => json!([bpe.ignore_merges, bpe.dropout]),
        _ => Value::Null,
    };
    Ok(json!([model.get_normalizer(), splitting, merging, start_ids(model)?]))
}

/// Runs the post-processor on one stand-in token, and takes what it puts in front.
pub(super) fn start_ids(model: &Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let stand_in = tokenizers::Token::new(u32::MAX, "a".to_owned(), (0, 1));
    let wrapped = model.post_process(tokenizers::Encoding::from_tokens(vec![stand_in], 0), None, true)?;
    Ok(wrapped.get_ids().iter().copied().take_while(|&id| id != u32::MAX).collect())
}

fn start_with(model: &mut Tokenizer, token: &str) -> tokenizers::Result<()> {
    let id = model.token_to_id(token).ok_or_else(|| format!("its start token {token:?} is not in the vocabulary"))?;
    let start = SpecialToken::new("start".to_owned(), vec![id], vec![token.to_owned()])?;
    let processor = TemplateProcessing::builder().try_single("start $A")?.special_tokens(vec![start]).build()?;
    model.with_post_processor(Some(processor));
    Ok(())
}

/// A byte-level BPE from [`VOCABULARY_FILES`]. Its class gives it the rest.
fn from_vocabulary(folder: &Path, settings: &Settings) -> Result<Tokenizer> {
    let [vocabulary, merges] = VOCABULARY_FILES.map(|name| folder.join(name));
    let is_byte_level = Class::of(settings).is_some_and(|class| class != Class::Llama);
    if !(vocabulary.exists() && merges.exists() && is_byte_level) {
        return Err(bad_input!(
            "{} has no {TOKENIZER_FILE}, nor the vocab.json and merges.txt of a GPT-2 or Qwen tokenizer; \
             `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)` in Python writes one",
            folder.display()
        ));
    }
    let bpe = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
    let mut model = Tokenizer::new(
        bpe.map_err(|cause| bad_input!("the vocab.json and merges.txt in {}: {cause}", folder.display()))?,
    );
    model.with_pre_tokenizer(Some(ByteLevel::default())).with_decoder(Some(ByteLevel::default()));
    Ok(model)
}
