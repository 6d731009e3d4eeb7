//! `wireup bench`.

mod check;

use crate::support::{run_locally, run_on_cluster};

#[test]
fn bench_reports_the_transport_of_each_operation() {
    let list_transports = |result: crate::support::ScriptResult| -> Vec<String> {
        let rows = result
            .expect_success()
            .lines()
            .skip(2)
            .map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.map(|row| format!("{} {}", row[0], row[3])).collect()
    };
    let multi_node = run_on_cluster(2, "wireup bench -H n0:2,n1 --transport tcp --iterations 5");
    assert_eq!(
        list_transports(multi_node),
        ["fence tcp", "modex tcp", "get shm", "construct tcp", "destruct tcp"]
    );
    let single_node = run_locally("wireup bench -n 3 --iterations 5 --operations destruct,modex");
    assert_eq!(list_transports(single_node), ["destruct shm", "modex shm"]);
}

#[test]
fn bench_prints_a_row_for_each_case_in_each_format() {
    let sweep = "wireup bench --local-nodes 3 -n 3 --iterations 9 --operations fence,modex --sizes 1,40K --algorithms tree,ring";
    let json = run_locally(&format!("{sweep} --format json"));
    let rows: Vec<serde_json::Value> = serde_json::from_str(json.expect_success()).unwrap();
    let cases: Vec<_> = rows
        .iter()
        .map(|row| format!("{} {}", row["algorithm"].as_str().unwrap(), row["bytes_per_rank"]))
        .collect();
    assert_eq!(cases, ["tree null", "tree 1", "tree 40960", "ring null", "ring 1", "ring 40960"]);
    for row in rows {
        let times = ["median_us", "p99_us", "max_us"].map(|time| row[time].as_f64().unwrap());
        assert!(row["calls"] == 9 && times[0] > 0.0 && times.is_sorted(), "{row}");
    }

    let csv =
        run_locally(&format!("{sweep} --format csv --plot out.svg && grep -c '^modex, ' out.svg"));
    let lines: Vec<_> = csv.expect_success().lines().collect();
    assert!(
        lines.len() == 8 && lines[0].starts_with("operation,bytes_per_rank,") && lines[7] == "2",
        "{csv:?}"
    );
}

#[test]
fn bench_reports_an_invalid_setup_in_one_line() {
    run_locally("wireup bench -n 1 --plot /absent/out.svg").expect_failure(1, &["/absent/out.svg"]);
    assert_eq!(
        run_locally("wireup bench --local-nodes 2 --transport verbs --device absent")
            .expect_failure(1, &["device"])
            .stdout,
        ""
    );
}
