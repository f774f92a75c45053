//! What a message calls the options for reading files: the keys of a config, or the flags of a command that has none.

/// Each in its backticks.
pub(crate) struct OptionNames {
    pub text_field: &'static str,
    pub prompt_field: &'static str,
    pub completion_field: &'static str,
    pub ignored_fields: &'static str,
    pub token_bits: &'static str,
    pub subset: &'static str,
    pub split: &'static str,
}

pub(super) const KEYS: OptionNames = OptionNames {
    text_field: "`data.text_field`",
    prompt_field: "`data.prompt_field`",
    completion_field: "`data.completion_field`",
    ignored_fields: "`data.ignored_fields`",
    token_bits: "`data.token_bits`",
    subset: "`data.subset`",
    split: "`data.split`",
};

pub(super) const FLAGS: OptionNames = OptionNames {
    text_field: "`--text-field`",
    prompt_field: "`--prompt-field`",
    completion_field: "`--completion-field`",
    ignored_fields: "`--ignored-fields`",
    token_bits: "`--token-bits`",
    subset: "`--subset`",
    split: "`--split`",
};
