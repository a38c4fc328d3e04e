"""A tool to offer, and calls of it as a model would write them."""

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}},
    "required": ["city"],
    "additionalProperties": False,
}
OSLO, RIO = '{"city": "Oslo"}', '{"city":"Rio", "n": 1.10}'
ONE, TWO = (f'{{"name": "weather", "arguments": {city}}}' for city in (OSLO, RIO))


def tool(name="weather", parameters=CITY, **members):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | members}
