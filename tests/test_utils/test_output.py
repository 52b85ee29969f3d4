import pytest

from thinkrl import InputError
from thinkrl.utils.output import PartialRows, claim_output


@pytest.mark.parametrize("may_hold", [(), ["*"]], ids=["file", "folder"])
def test_an_output_has_one_writer_and_an_unused_claim_leaves_nothing(tmp_path, may_hold):
    out = tmp_path / "new/out"
    with claim_output(out, may_hold):
        with pytest.raises(InputError, match="Another process"), claim_output(out, may_hold):
            pass
        # The refused claim has left the lock in place.
        with pytest.raises(InputError, match="Another process"), claim_output(out, may_hold):
            pass
    assert not list(tmp_path.iterdir())


def test_rows_from_a_damaged_line_on_are_made_again(tmp_path):
    first, second = PartialRows(tmp_path / "out"), PartialRows(tmp_path / "out")
    first.resume("job")
    first.add([{"n": 0}])
    with first.path.open("ab") as file:
        file.write(b'\0\0\n{"n": 2}\n')

    assert second.resume("job") == [{"n": 0}]
    second.add([{"n": 1}])
    second.finish()

    assert (tmp_path / "out").read_text() == '{"n": 0}\n{"n": 1}\n'


def test_a_call_that_finished_no_row_does_not_hold_up_another(tmp_path):
    first, second, third = (PartialRows(tmp_path / "out") for _ in range(3))
    first.resume("job")
    first.add([])

    assert second.resume("other job") == []
    second.add([{"n": 0}])
    assert third.resume("other job") == [{"n": 0}]
