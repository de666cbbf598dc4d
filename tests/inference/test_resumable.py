"""The resumable loop gives rows in order, and computes each request once."""

from hypothesis import given
from hypothesis import strategies as st

from mlx_vlmtrain.inference.resumable import resumable
from mlx_vlmtrain.system.journal import Journal


@given(st.lists(st.lists(st.integers(0, 9), unique=True, max_size=3)), st.integers(1, 4), st.integers(0, 9))
def test_a_stopped_loop_goes_on_and_computes_nothing_twice(rows, chunk_size, stop):
    journal, computed = Journal(), []

    def squares(numbers):
        for index in reversed(range(len(numbers))):
            computed.append(numbers[index])
            yield index, numbers[index] ** 2

    def results():
        return resumable(((row, {str(number): number for number in row}) for row in rows), squares, journal, chunk_size)

    list(zip(range(stop), results()))
    assert list(results()) == [(row, [number**2 for number in row]) for row in rows]
    assert sorted(computed) == sorted({number for row in rows for number in row})
