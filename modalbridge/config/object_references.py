"""Names for in-memory Python objects, which let a recipe's plain data refer to them."""

import hashlib
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import cloudpickle

from ..utils.errors import InputError

PREFIX = "<object>:"


@dataclass(frozen=True)
class ObjectReference:
    """The object `value`, and a `name` that ends in a hash of its content."""

    name: str
    value: Any = field(compare=False)

    def __deepcopy__(self, _: object) -> ObjectReference:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:  # Workers receive recipes through plain pickle, which rejects lambdas.
            return _load_reference, (self.name, cloudpickle.dumps(self.value))
        except Exception as error:
            raise InputError(
                f"{self.name} cannot be sent to a worker process: {error}. Pass jobs=1, or name "
                'the object as "file.py:name".'
            ) from error


def _load_reference(name: str, content: bytes) -> ObjectReference:
    return ObjectReference(name, cloudpickle.loads(content))


_REFERENCES: dict[str, ObjectReference] = {}


def register_object(value: Any) -> str:
    """Return the name under which `find_object` returns `value` in this process."""
    try:
        digest = hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
    except Exception:  # Its content is unknown, so no cached stage may match it.
        digest = uuid4().hex
    name = f"{PREFIX}{getattr(value, '__name__', type(value).__name__)}-{digest[:32]}"
    _REFERENCES[name] = ObjectReference(name, value)
    return name


def find_object(name: str) -> ObjectReference | None:
    """Return the object that this process registered as `name`, or None."""
    return _REFERENCES.get(name)
