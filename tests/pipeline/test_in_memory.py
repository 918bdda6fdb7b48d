from keepline.pipeline.in_memory import LocalSession


def test_a_repeated_id_is_stored_once_and_refused_for_other_bytes():
    session, headers = LocalSession(), {"Keepline-Id": "one"}
    first = session.add({"role": "user", "content": "hello"}, headers)
    assert session.add({"role": "user", "content": "hello"}, headers) == first
    assert session.ask("state")["head"] == "1"
    assert "already used for other bytes" in session.add({"role": "user", "content": "other"}, headers).rejected
