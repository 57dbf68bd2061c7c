from modalbridge.testing import check


def test_it_keeps_the_contract_of_its_kind():
    check("released_encoder", kind="encoder")
