from tte_registry.testing import check_method


def test_it_passes_every_check():
    check_method("confident")
