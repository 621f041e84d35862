"""The conversation that the SDKs have with a scripted model."""

import enum
import json

import pydantic

from harness import Model, Rule

CONTEXT = 4096
THOUGHT = "Let me see."
GREETING = "Grüße 🦀! A red fox, and 2 <"
ARGUMENTS = {"city": "Zürich", "days": 3}
RESULT = "-4 °C and snow"
ANSWER = "It snows."
REPORT = {"place": {"city": "Zürich", "sky": "snow"}, "degrees": None}


class Forecast(pydantic.BaseModel):
    city: str
    days: int


class Sky(enum.Enum):
    CLEAR = "clear"
    SNOW = "snow"


class Place(pydantic.BaseModel):
    city: str
    sky: Sky


class Report(pydantic.BaseModel):
    place: Place
    degrees: int | None


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def rules(model: Model) -> list[Rule]:
    """Each prompt must open reasoning."""
    call = model.reply(THOUGHT, model.call("Forecast", ARGUMENTS))
    greeting = model.reply(THOUGHT, GREETING)
    return [
        {"contains": RESULT, "reply": model.reply(THOUGHT, ANSWER)},
        {"contains": "Forecast?", "reply": call},
        {
            "contains": "Custom?",
            "reply": model.reply(THOUGHT, model.call("sky.ask", {"input": 'Say "when"'})),
        },
        {"contains": "Report!", "reply": model.reply(THOUGHT, json.dumps(REPORT, ensure_ascii=False))},
        {"contains": "Slowly!", "reply": greeting, "delay_ms": 500},
        {"contains": "Fail!", "reply": greeting, "fault": "the drive is gone"},
        {"contains": "Busy?", "full": True},
        {"ends_with": "Once upon", "reply": " a time."},
        {"contains": "Hello!", "reply": greeting},
    ]
