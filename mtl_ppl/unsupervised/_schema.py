"""Format 2: the documents that a saved `TopicFit` and `Detector` are. See `storage.schema`."""

from functools import partial

from mtl_ppl.storage.schema.fit import RUN
from mtl_ppl.storage.schema.model import ENGINE
from mtl_ppl.storage.schema.readers import MATRIX
from mtl_ppl.storage.tables import Conversion, OneOf, Record, optional
from mtl_ppl.unsupervised._counts import ADVICE, Vocabulary
from mtl_ppl.unsupervised._novelty.clusters import ClusterCounts, Rate, Rules
from mtl_ppl.unsupervised._novelty.state import DetectorSettings, DetectorState, Learned
from mtl_ppl.unsupervised._topics.dirichlet import DirichletProportions
from mtl_ppl.unsupervised._topics.logistic_normal import LogisticNormalProportions
from mtl_ppl.unsupervised._topics.posterior import Sampled, TopicPosterior, Variational
from mtl_ppl.unsupervised._topics.proportions import Proportions
from mtl_ppl.unsupervised._topics.state import CorpusTotals, TopicFitState
from mtl_ppl.unsupervised._topics.variational import TopicEstimate

_COLUMNS = Conversion(MATRIX.write, partial(MATRIX.read, advice=ADVICE))
_VOCABULARY = Record(Vocabulary, words="words", columns=("columns", _COLUMNS))

_PROPORTIONS = OneOf[Proportions](
    {
        "dirichlet": Record(DirichletProportions, size="num_topics"),
        "logistic normal": Record(LogisticNormalProportions, size="num_topics"),
    }
)
_TOPIC_ESTIMATE = Record(
    TopicEstimate,
    shapes="topic_concentrations",
    shared="shared",
    local="documents",
    log_evidence="log_evidence",
)
_TOPIC_POSTERIOR = OneOf[TopicPosterior](
    {
        "variational": Record(
            Variational,
            distribution=("proportions", _PROPORTIONS),
            estimate=("estimate", _TOPIC_ESTIMATE),
            lengths="lengths",
        ),
        "draws": Record(Sampled, distribution=("proportions", _PROPORTIONS), draws="draws"),
    }
)
_CORPUS_TOTALS = Record(
    CorpusTotals, num_documents="num_documents", num_empty="num_empty", shares="topic_shares"
)
_TOPIC_FIT = Record(
    TopicFitState,
    title="title",
    engine=("engine", ENGINE),
    vocabulary=("vocabulary", _VOCABULARY),
    posterior=("posterior", _TOPIC_POSTERIOR),
    outcome=("run", RUN),
    labels="labels",
    rows="fitted_documents",
    lengths="lengths",
    seen="words_in_use",
    counts="counts",
    totals=("totals", optional(_CORPUS_TOTALS)),
)

_SETTINGS = Record(
    DetectorSettings, update="update", rate="rate", smoothing="smoothing", memory="memory"
)
_RULES = Record(
    Rules,
    smoothing="smoothing",
    rate=("rate", Record(Rate, a="a", b="b", c="c")),
    soft="soft",
    memory="memory",
    typical_length="typical_length",
)
_LEARNED = Record(
    Learned,
    settings=("settings", _SETTINGS),
    vocabulary=("vocabulary", _VOCABULARY),
    frequencies="frequencies",
    rules=("rules", _RULES),
    validation="validation",
)
_CLUSTERS = Record(
    ClusterCounts,
    sizes="sizes",
    lengths="lengths",
    num_added="num_added",
    word_counts="word_counts",
    scales="count_scales",
)
_DETECTOR = Record(
    DetectorState,
    learned=("learned", _LEARNED),
    num_seen="num_seen",
    clusters=("clusters", _CLUSTERS),
)

DOCUMENT = OneOf[TopicFitState | DetectorState]({"topic fit": _TOPIC_FIT, "detector": _DETECTOR})
