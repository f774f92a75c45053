use serde_json::json;

use super::*;

/// Whatever is accepted has its answer among its choices, and each choice makes a row with its own targets.
#[test]
fn fuzz_questions() {
    let rows = [
        json!({"prompt": "2 + 2 is", "choices": ["4", " 語"], "answer": 0}),
        json!({"question": "", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}),
        json!({"ctx": "a ", "endings": ["b", "c", "d"], "label": "2"}),
    ];
    let reading = Reading { tokenizer: &Tokenizer::Bytes, options: &ReadOptions::default(), vocab_size: 257 };
    let folder = tempfile::tempdir().unwrap();
    let files = [folder.path().join("a.jsonl")];
    crate::fuzz::fuzz("questions", &rows.map(|row| row.to_string().into_bytes()), 1000, |_, input| {
        fs::write(&files[0], input).unwrap();
        let Ok(Some(questions)) = read_questions(&files, reading) else { return false };
        for question in questions {
            assert!(question.answer < question.choices.len());
            for choice in &question.choices {
                let mut batch = Batch::default();
                choice.append(4, &mut batch);
                assert_eq!(batch.targets.iter().filter(|&&id| id != NO_TARGET).count(), choice.target_count());
            }
        }
        true
    });
}
