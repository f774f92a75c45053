use serde_json::json;

use super::*;

#[test]
fn a_question_follows_its_passage() {
    let reading = Reading { tokenizer: &Tokenizer::Bytes, options: &ReadOptions::default(), vocab_size: 257 };
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    for (mut row, prompt) in [
        (json!({"context": "A red hat.", "question": "Colour?"}), "A red hat.\nColour?"),
        (json!({"article": "A hat.", "question": "A hat. Colour?"}), "A hat. Colour?"),
        (json!({"article": 17, "question": "Colour?"}), "Colour?"),
        (json!({"context": "", "question": "Colour?"}), "Colour?"),
        (json!({"context": "a note", "prompt": "Colour?"}), "Colour?"),
    ] {
        (row["choices"], row["answer"]) = (json!(["r", "b"]), json!(0));
        fs::write(file.path(), row.to_string()).unwrap();
        let mut batch = Batch::default();
        read_questions(&[file.path().to_owned()], reading).unwrap().unwrap()[0].choices[0].append(99, &mut batch);
        assert_eq!(batch.inputs, Vec::from_iter(format!("{prompt} ").bytes().map(u32::from)));
    }
}

/// Whatever is accepted has its answer among its choices, and each choice makes a row with its own targets.
#[test]
fn fuzz_questions() {
    let rows = [
        json!({"prompt": "2 + 2 is", "choices": ["4", " 語"], "answer": 0}),
        json!({"question": "", "passage": "p", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}),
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
