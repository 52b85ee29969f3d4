"""`math` never gives 1 to another value, nor 0 to the right one."""

import random
from decimal import Decimal

import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl.rewards import Failure, MathReward

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
FULL_WIDTH = {ord(digit): ord(digit) + 0xFEE0 for digit in "0123456789"}


@pytest.fixture(scope="module")
def reward():
    reward = MathReward()
    yield reward
    reward.close()


def score(reward, reply, gold):
    verdict = reward.grade(reply, gold)
    return None if isinstance(verdict, Failure) else verdict.value


def spellings(value):
    """Write a positive decimal in each way that has only one reading."""
    plain, grouped = f"{value:f}", f"{value:,f}"
    mantissa, exponent = f"{value:e}".split("e")
    power = int(exponent)
    above, below = value.as_integer_ratio()
    whole, rest = divmod(above, below)
    german = f"{value:,.12f}".translate(str.maketrans(",.", ".,"))
    yield from (plain, grouped, plain.translate(FULL_WIDTH), f"{german} €", f"€{grouped}")
    yield from (grouped.replace(",", gap) for gap in (" ", "\u202f", "'", "{,}", r"\,"))
    yield from (f"{mantissa}e{power}", f"{mantissa}E{power:+03d}", f"{mantissa} x 10^{power}")
    yield rf"{mantissa} \times 10^{{{power}}}"
    yield f"{mantissa}\u00d710{str(power).translate(SUPERSCRIPTS)}"
    yield from (f"{above}/{below}", rf"\dfrac{{{above}}}{{{below}}}")
    yield from (f"{value.scaleb(-6):f} million", f"€{value.scaleb(-9):f}bn")
    if whole and rest:
        yield from (f"{whole} {rest}/{below}", rf"{whole}\frac{{{rest}}}{{{below}}}")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2, 3))]
)
def test_two_spellings_of_a_value_are_equal_and_a_nearby_value_is_not(reward, seed):
    rng = random.Random(seed)
    for _ in range(150):
        digits, power = rng.randrange(2, 10 ** rng.randint(1, 8)), rng.randint(-12, 9)
        value = Decimal(digits).scaleb(power)
        near = rng.choice([Decimal(digits + 1), Decimal(digits - 1), Decimal(digits * 10)])
        sign, other_sign = rng.choice([("", "-"), ("-", ""), ("\u2212", "")])
        gold, same = (sign + text for text in rng.sample(list(spellings(value)), 2))
        other = sign + rng.choice(list(spellings(near.scaleb(power))))
        form = rng.choice([r"So \boxed{@}.", "<answer>@</answer>", "We get @ in the end."])
        replies = [
            form.replace("@", text) for text in (same, other, other_sign + same[len(sign) :])
        ]
        assert [score(reward, reply, gold) for reply in replies] == [1, 0, 0], (gold, replies)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("4.5e33", r"4.5 \times 10^{33} \text{ erg/s}", r"4.5 \times 10^{32}"),
        ("3e-4", r"3\mathrm{e}{-4}", r"3 \cdot e - 4"),
        ("3e + 1", "3e+1", "30"),
        ("(1e3, 2)", "(1000, 2)", "(100, 2)"),
        ("2.5e8", r"v = 250 \text{ million}", "v = 250"),
        ("3 billion", r"3{,}000 \text{ million}", "3"),
        ("$2.5M", "2,500,000", "2.5"),
        ("12,34,567", "1234567", "12"),
        ("1.234.567,8", "1,234,567.8", "1.2345678"),
        ("0,25", r"\frac14", "25"),
        ("12.5", "12,5", "125"),
        ("45-", "-45", "45"),
        ("205", r"\text{two hundred and five}", r"\text{two hundred}"),
        ("two thirds", "2/3", "2"),
        ("-2½", "-2.5", "-1.5"),
        ("3.5", r"3 \text{ and } 1/2", "3 1/3"),
        ("1/6", r"0.1\overline{6}", r"0.\overline{16}"),
        ("1024", "2¹⁰", "210"),
        ("2**-10", r"\frac{1}{1024}", "2^-11"),
        ("10^{100}", "100^{50}", "10^{100} + 1"),
        (r"\frac{1}{7^{80}}", "49^{-40}", r"\frac{1}{7^{81}}"),
        (r"\frac{\pi}{200!}", r"\frac{201\pi}{201!}", r"\frac{\pi}{201!}"),
        (r"\frac{x}{5^{90}}", "5^{-90} x", r"\frac{x}{5^{91}}"),
        ("(0.00000002, 1)", r"(2 \cdot 10^{-8}, 1)", "(0.00000003, 1)"),
        ("e^{-100}", r"\frac{1}{e^{100}}", "0"),
        (r"\sqrt{2} + \sqrt{3}", r"\sqrt{5 + 2\sqrt{6}}", r"\sqrt{5}"),
        ("1/3", "0.333333", "0.333"),
        (r"\sqrt{2}", "1.414214", "1.414215"),
        (0.1 + 0.2, "0.3", "0.3000001"),
        (Decimal("1E+3"), "1000", "1"),
        (r"2 \cdot 3", "6", "5"),
        ("4h", r"h \cdot 4", "4"),
        ("5ab", "5ba", "5"),
        ("x + 2t", "2t + x", "x + 2"),
        ("9", r"9 \text{ m}", r"9 \text{ thousand}"),
        ("9", "9th", r"9 \text{ squared}"),
        ("5 km", r"5000\,\mathrm{m}", r"5 \text{ m}"),
        ("5m", r"5 \text{ metres}", "6"),
        (r"2\sqrt{3}", r"2\sqrt{3} \text{ cm}^2", r"2\sqrt{3} \text{ million}"),
        ("3, 4", r"3 \text{ cm}, 4 \text{ cm}", r"3 \text{ cm}"),
        ("$0.50", r"50 \text{ cents}", "€0.50"),
        ("25%", "0.25", r"0.25\%"),
        ("12.5", r"12.5\%", r"1.25\%"),
        ("30", r"30^\circ", r"31^\circ"),
        ("52_8", "52_{8}", "52_9"),
        (["$8$"], "8", "9"),
        (r"['$\\frac{1}{2}$']", "0.5", "2"),
        (["0.5", "1/2"], r"\frac12", "1"),
        ([3, 5], "5, 3", "4"),
        (r"They are $\boxed{3}$ and $\boxed{5}$.", "3, 5", "5"),
        (str(7**500), f"{7**500:,}", str(7**500 + 1)),
        ("9.8", r"9.8 \, \frac{\text{m}}{\text{s}^2}", r"9.8 \text{ or more}"),
        ("10, 20", r"10\%, 20\%", r"10\%"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_right_value_pays_and_another_does_not(reward, gold, right, wrong):
    assert [score(reward, rf"\boxed{{{text}}}", gold) for text in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("It comes to $4 million.", "4e6", "4"),
        ("It comes to $4$ million.", "4e6", "4"),
        (r"It comes to $\boxed{4}$ million.", "4e6", "4"),
        ("She pays $40k a year.", "40000", "40"),
        ("The area is 12 cm².", "12", "2"),
        ("It takes 2 1/2 hours.", "150 minutes", "1/2"),
        ("That makes 3½ cups.", "3.5", "3"),
        ("She needs 370g of flour.", "370", "37"),
        ("The side is 2\u221a3 long.", r"\sqrt{12}", "3"),
        ("There are 2^10 ways.", "1024", "10"),
        ("The answer is twenty-one.", "21", "1"),
        (r"I put it in \boxed{your answer}: \boxed{8}", "8", "9"),
        (r"A day gives \boxed{6} eggs, so two give \boxed{12}.", "12", "6"),
        (r"Here x is \boxed{6}, so y is \boxed{12}.", "6, 12", "6"),
        (r"\boxed{6}. Wait, there are two days. The answer is 12.", "12", "6"),
        (r"One day gives \boxed{6}. <answer>12</answer>", "12", "6"),
        (r"\boxed{6}. So the answer is 6 eggs for 2 days.", "6", "2"),
        ("\\boxed{6}\nQuestion: 3 + 4?\nThe answer is 7", "6", "7"),
        (r"\boxed{6}. We check our answer: 12 / 2 = 6, so the answer is right.", "6", "12"),
        (r"\boxed{2 + 3} = \boxed{5}", "5", "3"),
    ],
)
def test_the_final_answer_is_read_whole(reward, reply, right, wrong):
    assert [score(reward, reply, gold) for gold in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("1234", "1.234"),
        ("1.234", "1,234"),
        ("12.5", "12,5"),
        (r"\boxed{5,3}", "3,5"),
        ("-1200", "(1,200)"),
        ("7000", "7k"),
        (r"\boxed{7m}", "7"),
        ("7 dozen", "7"),
        ("0.5%", "0.5"),
        ("52", "52_8"),
        ("It is 2:15", "4:30"),
        (r"\boxed{5 \text{ pears}}", "5 apples"),
        ("123456789012", "1.23457E+11"),
        ("3", ["3", "5"]),
        (r"Ann has \boxed{3}. Ben has \boxed{5}.", "5"),
        (r"\boxed{6}. Oops, I left one out, which makes 7.", "6"),
        (r"\boxed{6}. Oops, I left one out, which makes 7.", "7"),
    ],
)
def test_what_is_right_in_only_one_reading_gets_no_score(reward, reply, gold):
    failure = reward.grade(reply, gold)
    assert isinstance(failure, Failure)
    assert failure.is_known
    assert score(reward, "99", gold) == 0


@pytest.mark.parametrize(
    "gold",
    [
        "#DIV/0!",
        "#N/A",
        "#NAME?",
        "#WERT!",
        "Err:502",
        "NaN",
        "n/a",
        "=B2*3",
        "2-Jan",
        [],
        ["1", ""],
    ],
)
def test_a_cell_without_a_value_is_reported(gold, caplog):
    reward, episode = MathReward(), make_episode("0", answer=gold)
    reward.check(episode.task)
    assert "cannot be read" in caplog.text
    assert isinstance(reward.score([episode])[0], Failure)


@pytest.mark.parametrize(
    ("gold", "option"), [("12,5", "decimal_mark"), (["3", "5"], "reference_list")]
)
def test_an_ambiguous_gold_is_reported_once_with_the_option_that_settles_it(gold, option, caplog):
    reward = MathReward()
    for _ in range(2):
        reward.check(make_episode("", answer=gold).task)
    assert caplog.text.count(option) == 1


def test_the_first_answer_that_gets_no_score_is_reported(caplog):
    reward = MathReward()
    assert [score(reward, "1.5", "1,500"), score(reward, "2500", "2.500")] == [None, None]
    assert caplog.text.count("decimal_mark") == 1


@pytest.mark.parametrize(
    ("options", "gold", "scores"),
    [
        ({"decimal_mark": ","}, "12,5", {"12.5": 1, "125": 0}),
        ({"decimal_mark": ","}, "1.234", {"1234": 1, "617/500": 0}),
        ({"decimal_mark": ","}, 1.234, {"1234": 0, "617/500": 1}),
        ({"decimal_mark": "."}, "1.234", {"1234": 0, "617/500": 1}),
        ({"decimal_mark": "."}, "12,5", {"12.5": 0}),
        ({"reference_list": "any"}, ["3", "5"], {"3": 1, "5": 1, "3 or 5": 0}),
        ({"reference_list": "all"}, ["3", "5"], {"3": 0, "3, 5": 1}),
    ],
)
def test_an_option_settles_the_reading(reward, options, gold, scores):
    settled = MathReward(**options)
    settled._comparer = settled._comparer._replace(checker=reward._comparer.checker)
    assert {text: score(settled, rf"\boxed{{{text}}}", gold) for text in scores} == scores
