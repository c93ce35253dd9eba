def test_weights_json_has_stable_keys(wam):
    entries = wam("weights", "--json").json
    assert [list(entry) for entry in entries] == [["name", "path", "source", "terms", "url", "present"]] * 2
    assert [(entry["name"], entry["present"]) for entry in entries] == [("default", True), ("outdoor", False)]
