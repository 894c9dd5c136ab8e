from precadvisor.facts.libraries import Efficiency, Situation
from precadvisor.libraries import LIBRARIES
from precadvisor.resources import DATABASE, read_toml
from tests.facts.schemas import libraries as schemas


def test_efficiencies_fit_their_schema():
    for row in read_toml(DATABASE / "libraries.toml")["efficiency"]:
        efficiency = schemas.Efficiency.model_validate(row)
        assert set(efficiency.library or ()) <= set(LIBRARIES)
    assert set(schemas.Efficiency.model_fields) == {
        *Efficiency._fields,
        *Situation._fields,
        "source",
        "confirmed",
    }
