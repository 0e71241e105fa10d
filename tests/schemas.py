"""Twenty varied JSON schemas, each of which bounds the length of its documents."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, most, least=0):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 12}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
FLAG = {"type": "boolean"}

SCHEMAS = [
    record(name=WORD, age=AGE),
    record(answer=FLAG),
    record(colour={"enum": ["red", "grün", "青", 7, None]}),
    record(version={"const": {"major": 1, "tags": ["a"]}}),
    record(tags=array(WORD, 3, 1)),
    array(AGE, 4, 4),
    array(array(FLAG, 2), 2, 1),
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2,4}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(host={"type": "string", "format": "ipv4"}),
    record(note={"type": ["string", "null"], "minLength": 3, "maxLength": 6}),
    record(value={"anyOf": [AGE, WORD, record(ok=FLAG)]}),
    {"oneOf": [record(kind={"const": "cat"}, lives=AGE), record(kind={"const": "dog"}, good=FLAG)]},
    record(level={"allOf": [AGE, {"minimum": 100}]}),
    record(step={"type": "integer", "exclusiveMinimum": -50, "exclusiveMaximum": 50, "multipleOf": 5}),
    record(title=WORD, subtitle=WORD, pages=AGE) | {"required": ["pages"]},
    record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=AGE, y=AGE)}},
    {"type": "array", "prefixItems": [WORD, FLAG, AGE], "items": False, "minItems": 3},
    record(**{'a "quoted" key': record(**{"é\n": FLAG})}),
]
