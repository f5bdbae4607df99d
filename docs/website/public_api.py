"""A Griffe extension that keeps private constructors and members out of the reference."""

from typing import Any

import griffe

# The library makes these objects and hands them to the user, who never calls their constructors.
RESULTS = {
    "Choice",
    "Comparison",
    "DetectionCost",
    "Detector",
    "Fit",
    "GroupEffects",
    "SelectionPath",
    "Space",
    "TopicFit",
}
# Only the engines use the members of these classes and of their subclasses.
OPAQUE = {"BaseLikelihood", "Engine", "GeneralisedNormal", "LatentStructure", "Prior"}


class PublicApi(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        # Griffe reads a doctest as code only under the plural heading.
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.name in RESULTS:
            cls.members.pop("__init__", None)
        if isinstance(init := cls.members.get("__init__"), griffe.Function):
            public = [given for given in init.parameters if not given.name.startswith("_")]
            init.parameters = griffe.Parameters(*public)
        if any(base.name in OPAQUE for base in [cls, *cls.mro()]):
            for name in [name for name in cls.members if name != "__init__"]:
                cls.del_member(name)
