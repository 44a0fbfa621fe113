"""Validates the JSON Lines on standard input against the schema named as the argument."""

import json
import sys
from pathlib import Path

import jsonschema

schema = json.loads(Path(sys.argv[1]).read_bytes())
validator_class = jsonschema.validators.validator_for(schema)
validator_class.check_schema(schema)
validator = validator_class(schema)
for line in sys.stdin.buffer:
    if error := jsonschema.exceptions.best_match(validator.iter_errors(json.loads(line))):
        sys.exit(f"{error.json_path}: {error.message[:500]}\nin {line[:1000].decode('latin-1')}")
