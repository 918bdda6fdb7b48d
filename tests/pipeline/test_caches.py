from keepline.pipeline.caches import SizedCache


def test_the_least_recently_used_goes_first_and_a_value_over_the_limit_stays_alone():
    dropped = []
    cache = SizedCache(10, lambda key, _: dropped.append(key))
    cache.put("a", 1, 5)
    cache.put("b", 2, 5)
    assert (cache.get("a"), cache.values()) == (1, [1, 2])
    cache.put("c", 3, 5)
    assert dropped == ["b"]
    cache.put("huge", 4, 99)
    assert (dropped, cache.values()) == (["b", "a", "c"], [4])
