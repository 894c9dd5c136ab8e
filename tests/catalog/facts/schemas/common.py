"""What the forms of all the files in database/ share."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, Field, model_validator

Precision = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4"]
Capability = Annotated[str, Field(pattern=r"^\d{1,2}\.\d$")]
Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, le=1)]


class Strict(BaseModel, extra="forbid"):
    pass


class Sourced(Strict):
    source: Annotated[str, Field(min_length=5)]
    confirmed: bool = True

    @model_validator(mode="after")
    def _honestly_marked(self):
        if self.confirmed and re.search("recalled|guess|from memory", self.source):
            raise ValueError("a recalled or guessed row needs confirmed = false")
        return self
