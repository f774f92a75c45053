use super::axis::{Axis, tick_label};
use super::{HeatMap, Line, Plot};

const MARKUP: &str = "<script>\"\0";

fn labels(values: &[f64], log: bool) -> String {
    let ticks = Axis::around(values.iter().copied(), log, 0.0).ticks;
    ticks.into_iter().map(tick_label).collect::<Vec<_>>().join(" ")
}

/// The points of each element with this tag.
fn shapes(svg: &str, tag: &str) -> Vec<Vec<(i32, i32)>> {
    let point = |pair: &str| pair.split_once(',').map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap())).unwrap();
    let elements = svg.lines().filter(|line| line.starts_with(tag));
    let lists = elements.map(|line| line.split("points=\"").nth(1).unwrap().split('"').next().unwrap());
    lists.map(|list| list.split_whitespace().map(point).collect()).collect()
}

#[test]
fn ticks_are_round_numbers() {
    assert_eq!(labels(&[0.0, 2500.0], false), "0 500 1k 1.5k 2k 2.5k");
    assert_eq!(labels(&[0.0, 1.0], false), "0 0.2 0.4 0.6 0.8 1");
    assert_eq!(labels(&[1.0, 3.0], false), "1 2 3");
    assert_eq!(labels(&[0.0, 3e-4], false), "0 5e-5 1e-4 1.5e-4 2e-4 2.5e-4 3e-4");
    assert_eq!(labels(&[2.1, 4.9], true), "2.5 3 3.5 4 4.5");
    assert_eq!(labels(&[0.0, 0.2, 6.0, f64::NAN], true), "0.2 0.5 1 2 5");
    assert_eq!(labels(&[1e-3, 1e2], true), "0.001 0.01 0.1 1 10 100");
    let lengths = Axis::around([64.0, 1024.0].into_iter(), true, 0.0).ticked_at(vec![1024.0, 64.0, 65.0, 64.0]);
    assert_eq!(lengths.ticks.into_iter().map(tick_label).collect::<Vec<_>>(), ["64", "1024"]);
}

#[test]
fn a_long_line_is_thinned_and_keeps_its_spike() {
    let points = (0..100_000).map(|x| (f64::from(x), if x == 50_123 { 100.0 } else { 1.0 }));
    let svg = Plot::new("").line(Line::new("", points)).to_svg();
    assert!(svg.len() < 20_000, "{} bytes", svg.len());
    let top = |points: &[(i32, i32)]| points.iter().map(|point| point.1).min().unwrap();
    let (band, line) = (shapes(&svg, "<polygon").remove(0), shapes(&svg, "<polyline").pop().unwrap());
    assert!(top(&band) < 200 && top(&line) > 1000, "{} and {}", top(&band), top(&line));
}

#[test]
fn powers_lie_evenly_on_log_axes() {
    let svg = Plot::new("").log_x().log_y().line(Line::new("", [(1.0, 1e3), (8.0, 1e2), (64.0, 1e1)])).to_svg();
    let [a, b, c] = shapes(&svg, "<polyline").pop().unwrap()[..] else { panic!("{svg}") };
    assert!(a.0 < b.0 && a.1 < b.1 && (a.0 + c.0 - 2 * b.0).abs() <= 2 && (a.1 + c.1 - 2 * b.1).abs() <= 2, "{svg}");
}

#[test]
fn any_numbers_and_any_text_make_a_whole_picture() {
    let awkward = [0.0, -0.0, 1.0, -1.0, 1e-320, 1e-99, 9e99, -9e99, f64::MAX, f64::NAN, f64::INFINITY];
    let pairs = awkward.iter().flat_map(|&a| awkward.map(|b| vec![a, b]));
    for values in pairs.chain([vec![]]) {
        let line = Line::with_band(MARKUP, values.iter().map(|&value| (value, value, values[0], values[1])));
        let plot = Plot::new(MARKUP).labels(MARKUP, MARKUP).line(line);
        let map =
            HeatMap::new(MARKUP, [values.clone()]).labels(MARKUP, MARKUP).row_names([MARKUP]).column_names([MARKUP]);
        for svg in [plot.to_svg(), plot.log_x().log_y().to_svg(), map.to_svg(), map.log_scale().to_svg()] {
            assert!(svg.ends_with("</svg>\n") && svg.contains("&lt;script&gt;&quot;␀"), "{values:?}: {svg}");
            assert!(!svg.contains("<script") && !svg.contains('\0') && !svg.contains("NaN"), "{values:?}: {svg}");
        }
    }
}

#[test]
fn a_large_heat_map_is_small_and_keeps_its_diagonal() {
    let rows = (0..960).map(|row| (0..960).map(move |column| f32::from(row == column)));
    let svg = HeatMap::new("", rows).to_svg();
    assert!(svg.len() < 40_000, "{} bytes", svg.len());
    // One more is in the key.
    assert_eq!(svg.matches("fill=\"#FAE43C\"").count(), 96 + 1);
}

#[test]
fn a_long_name_keeps_the_middle_in_which_it_differs() {
    let name = |rate| format!("layer.gdn.mixer.head_dim=8,optimizer.lr={rate},optimizer.weight_decay=0.1");
    let svg = Plot::new("").line(Line::new(name(7), [(0.0, 1.0)])).line(Line::new(name(9), [(0.0, 2.0)])).to_svg();
    assert!(svg.contains("lr=7") && svg.contains("lr=9") && svg.contains("optimizer.weight_decay=0.1"));
}
