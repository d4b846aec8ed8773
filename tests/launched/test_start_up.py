from tests.launched.harness import Cases


def test_the_profile_stops_short_of_slow_sizes_and_still_predicts_them(tmp_path):
    # A rank profiles three layers that each take 1 ms a sample, and trains six of them.
    (first, second), seconds = Cases("start_up", tmp_path)["profiled"]
    assert first == second and 32 <= first[-1] <= 256
    assert seconds[1024] > 0.8 * 6 * 1.024


def test_a_model_with_experts_is_clipped_as_deepspeed_does_it(tmp_path):
    [(ours, theirs), (ours_on_1, theirs_on_1)] = Cases("start_up", tmp_path)["clipped"]
    assert (ours, ours_on_1) == (theirs, theirs_on_1)
