"""`mmt reproduce`: tables of systems, trained and scored."""

from mmt_models.tools.experiments.colours import ColourStudy
from mmt_models.tools.experiments.masking import MaskingStudy
from mmt_models.tools.experiments.published import PublishedStudy
from mmt_models.tools.experiments.study import Study

STUDIES: dict[str, type[Study]] = {
    "published": PublishedStudy,
    "masking": MaskingStudy,
    "colours": ColourStudy,
}
