//! Whether an answer is right: both it and the row's own are cut down to a *key*, and the keys must be the same.

use fancy_regex::Regex;

use super::config::Match;
use crate::error::{Result, bad_input};

/// A sign counts only where it cannot be a hyphen or a subtraction. Commas, and the spaces that are made for it, count only
/// between groups of three digits.
const NUMBER: &str = r"(?x)
    (?<sign> (?<! [\w)\]] ) [-−] [$€£]? )?
    (?: (?<whole> [0-9]{1,3} (?: [,\u00a0\u2009\u202f] [0-9]{3} )+ (?! [0-9] ) | [0-9]+ ) | (?<! [\w.] ) (?= \.[0-9] ) )
    (?: \. (?<decimals> [0-9]+ ) )?
    (?: [eE] (?<exponent> [-+]? [0-9]{1,3} ) (?! \w ) )?
    (?<divisor> / [0-9]+ )?";

pub(crate) enum Judge {
    /// The text without the white space around it.
    Exact,
    /// The last number, however it is written: `1,000.50` is `1000.5`.
    Number(Regex),
    /// The last match, or its first group that took part.
    Pattern(Regex),
}

impl Judge {
    pub(crate) fn new(kind: Option<Match>, pattern: Option<&str>) -> Result<Self> {
        let compiled = |pattern: &str| {
            Regex::new(pattern).map_err(|cause| bad_input!("the pattern `{pattern}` is no regular expression: {cause}"))
        };
        match (kind, pattern) {
            (None | Some(Match::Exact), None) => Ok(Self::Exact),
            (Some(Match::Number), None) => compiled(NUMBER).map(Self::Number),
            (None | Some(Match::Regex), Some(pattern)) => compiled(pattern).map(Self::Pattern),
            (Some(Match::Regex), None) => Err(bad_input!("the match `regex` needs a pattern")),
            (Some(kind), Some(_)) => Err(bad_input!("a pattern is for the match `regex`, and not for `{kind}`")),
        }
    }

    pub(super) fn kind(&self) -> Match {
        match self {
            Self::Exact => Match::Exact,
            Self::Number(_) => Match::Number,
            Self::Pattern(_) => Match::Regex,
        }
    }

    /// `None` if the answer has no number, or no match. The error is the cause, for the caller to place.
    pub(super) fn key(&self, answer: &str) -> Result<Option<String>, String> {
        let (Self::Number(regex) | Self::Pattern(regex)) = self else { return Ok(Some(answer.trim().to_owned())) };
        let mut last = None;
        for groups in regex.captures_iter(answer) {
            let groups = groups.map_err(|cause| format!("the pattern cannot be matched: {cause}"))?;
            // A pattern such as `\d*` also matches nothing, at the end of any text.
            last = Some(groups).filter(|groups| !groups[0].is_empty()).or(last);
        }
        let Some(groups) = last else { return Ok(None) };
        if self.kind() == Match::Regex {
            let group = groups.iter().skip(1).flatten().next();
            return Ok(Some(group.map_or(&groups[0], |group| group.as_str()).trim().to_owned()));
        }
        let part = |name| groups.name(name).map_or("", |group| group.as_str());
        let whole = String::from_iter(part("whole").chars().filter(char::is_ascii_digit));
        let (whole, decimals) = shifted(&whole, part("decimals"), part("exponent").parse().unwrap_or(0));
        let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
        let decimals = decimals.trim_end_matches('0');
        let point = if decimals.is_empty() { "" } else { "." };
        let sign = if part("sign").is_empty() || (whole == "0" && decimals.is_empty()) { "" } else { "-" };
        Ok(Some(format!("{sign}{whole}{point}{decimals}{}", part("divisor"))))
    }

    /// The key of a row's own answer. One that a pattern does not match is taken to be the key itself, as `42` is for
    /// `\\boxed\{(.*)\}`.
    pub(super) fn expected_key(&self, answer: &str) -> Result<String, String> {
        // A comma with a space after it makes a list.
        let is_numeral = |sign: char| sign.is_ascii_digit() || " ,.-−".contains(sign);
        let is_all_digits = answer.trim().chars().all(is_numeral) && !answer.contains(", ");
        if matches!(self, Self::Number(number) if is_all_digits && number.find_iter(answer).count() > 1) {
            return Err(format!(
                "the row's answer `{}` may be one number or several; write one as 1234.5 or 1,234.5",
                answer.trim()
            ));
        }
        match self.key(answer)? {
            Some(key) => Ok(key),
            None if self.kind() == Match::Regex => Ok(answer.trim().to_owned()),
            None => Err("the row's answer holds no number".to_owned()),
        }
    }
}

/// The digits before and after the point, once it has moved `exponent` places to the right.
fn shifted(whole: &str, decimals: &str, exponent: isize) -> (String, String) {
    let zeros = "0".repeat(exponent.unsigned_abs());
    let mut digits = format!("{zeros}{whole}{decimals}{zeros}");
    let decimals = digits.split_off((zeros.len() + whole.len()).saturating_add_signed(exponent));
    (digits, decimals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_number_is_found_however_it_is_written() {
        let judge = Judge::new(Some(Match::Number), None).unwrap();
        for (answer, key) in [
            ("48/2 = <<48/2=24>>24 clips.\n#### 72", "72"),
            ("It costs $1,000.50.", "1000.5"),
            ("18.00 dollars", "18"),
            ("The answer is 100.", "100"),
            ("1,2,3", "3"),
            ("12,3456", "3456"),
            ("so x = -7", "-7"),
            ("a loss of -$7", "-7"),
            ("−0.5", "-0.5"),
            ("10-5", "5"),
            ("(1)-5", "5"),
            ("about .25", "0.25"),
            ("done.25", "25"),
            ("007", "7"),
            ("-0.0", "0"),
            ("1E+03", "1000"),
            ("-2.5e-3 m", "-0.0025"),
            ("12.345e1", "123.45"),
            ("1\u{202f}000", "1000"),
            ("3/4 of it", "3/4"),
            ("12345678901234567891", "12345678901234567891"),
        ] {
            assert_eq!(judge.key(answer).unwrap().as_deref(), Some(key), "{answer}");
        }
        assert_eq!(judge.key("none - at all.").unwrap(), None);
        assert!(["Paris", "1,5", "1 000", "1.000,5"].iter().all(|answer| judge.expected_key(answer).is_err()));
        assert_eq!(judge.expected_key(" -1,000.5.").unwrap(), "-1000.5");
    }

    #[test]
    fn a_pattern_gives_its_last_match_or_its_group() {
        let key = |pattern, answer| Judge::new(None, Some(pattern)).unwrap().key(answer).unwrap();
        assert_eq!(key(r"Answer: (\w)|\((\w)\)", "Answer: A, no, (C).").as_deref(), Some("C"));
        assert_eq!(key(r"\d*", "1 and 23 cats").as_deref(), Some("23"));
        assert_eq!(key("yes|no", "maybe"), None);
        assert_eq!(Judge::new(None, Some(r"\[(.*)\]")).unwrap().expected_key(" 42\n").unwrap(), "42");
        assert_eq!(Judge::Exact.key(" Yo \n").unwrap().as_deref(), Some("Yo"));
        assert!(Judge::new(None, Some("(")).is_err() && Judge::new(Some(Match::Exact), Some("a")).is_err());
    }
}
