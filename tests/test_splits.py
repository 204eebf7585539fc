"""The class order and the steps."""

from itertools import product

from cilref import splits


def test_class_order_and_splits():
    assert splits.class_order(100)[:10] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert splits.step_sizes("b0-3", 10) == (4, 3, 3)
    assert splits.step_sizes("b50-5", 100) == (50, 10, 10, 10, 10, 10)
    assert splits.step_sizes("6+2+2+2", 12) == (6, 2, 2, 2)
    assert all(1 <= cell // 8 <= 6 and 1 <= cell % 8 <= 6 for cell in splits.draw_patches(16))


def test_a_split_name_gives_back_its_sizes():
    for sizes in (sizes for steps in range(1, 5) for sizes in product(range(2, 7), repeat=steps)):
        assert splits.step_sizes(splits.split_name(sizes), sum(sizes)) == tuple(sizes)
