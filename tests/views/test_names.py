from raytop.history import History
from raytop.model import Cluster, Job
from raytop.views.selection import job_label
from raytop.widgets.context import Context
from raytop.widgets.graphics import ASCII

RANDOM, CHOSEN = "raysubmit_7hQx2LmNp9RsTuVw", "raysubmit_of_my_own"
CLUSTER = Cluster(1.8e9, jobs=(Job("01", RANDOM), Job("02", CHOSEN)))


def test_a_random_id_is_short_beside_other_words_and_still_names_its_job():
    context = Context(CLUSTER, History(), ASCII)
    assert [context.job_title(label) for label in (RANDOM, CHOSEN)] == ["raysubmit_7hQx", CHOSEN]
    assert [job_label(CLUSTER, each) for each in ("raysubmit_7hQx", "raysubmit_")] == [RANDOM, None]
