from tests.support.lm_eval import assert_matches_own_backend


def test_each_choice_gets_the_log_likelihood_of_lm_evals_own_backend(local):
    assert_matches_own_backend(local.url)
