import pytest
from pydantic import BaseModel, ValidationError

from evalkit._utils.validation import format_validation_error


class Order(BaseModel):
    id: str
    gifts: list[bool]


MISSING_ID = "id: Field required"
INVALID_GIFT = "gifts[1]: Input should be a valid boolean"
DATA = {"gifts": [True, None]}


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (DATA, {}, MISSING_ID),
        (DATA, {"limit": 5, "root": "order"}, f"{MISSING_ID}; {INVALID_GIFT}"),
        (DATA, {"limit": 2, "include_input": True}, f"{MISSING_ID}; {INVALID_GIFT}, got None"),
        (1, {}, "Input should be a valid dictionary or instance of Order"),
        (1, {"root": "order"}, "order: Input should be a valid dictionary or instance of Order"),
    ],
)
def test_a_validation_error_is_formatted_on_one_line(data, options, expected):
    with pytest.raises(ValidationError) as error:
        Order.model_validate(data)
    assert format_validation_error(error.value, **options) == expected
