"""`mmt reproduce`: tables of systems, trained and scored."""

import mmt_models.systems  # noqa: F401
from mmt_models.experiments.colours import ColourStudy
from mmt_models.experiments.masking import MaskingStudy
from mmt_models.experiments.published import PublishedStudy
from mmt_models.experiments.study import Study

STUDIES: dict[str, type[Study]] = {
    "published": PublishedStudy,
    "masking": MaskingStudy,
    "colours": ColourStudy,
}
