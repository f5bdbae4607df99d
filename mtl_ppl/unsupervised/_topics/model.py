"""Topic models: each document is a task, θ = Λ s, with the topics as Λ (Zhang 2006, 9.2)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.data.columns import MatrixLike
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.priors.sites import is_traced
from mtl_ppl.runtime import backend
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted, progress_bar, require_positive, require_whole, warn
from mtl_ppl.unsupervised._counts import Counts, Vocabulary, document_labels
from mtl_ppl.unsupervised._observation import require_room_for_model, sample_counts
from mtl_ppl.unsupervised._topics import sampling
from mtl_ppl.unsupervised._topics.dirichlet import DirichletProportions
from mtl_ppl.unsupervised._topics.fit import TopicFit
from mtl_ppl.unsupervised._topics.logistic_normal import LogisticNormalProportions
from mtl_ppl.unsupervised._topics.posterior import Sampled, TopicPosterior, Variational
from mtl_ppl.unsupervised._topics.proportions import Proportions
from mtl_ppl.unsupervised._topics.seeding import canonical_order
from mtl_ppl.unsupervised._topics.state import TopicFitState
from mtl_ppl.unsupervised._topics.variational import Corpus, find_mode

_DEFAULT_ENGINE = EM(tolerance=1e-5)
# About how many arrays of EM's state are alive at once.
_STATE_COPIES = 16


@dataclass(frozen=True)
class TopicModel(ABC):
    """topics ~ Dirichlet(smoothing), and counts ~ Multinomial(length, proportions · topics)."""

    n: int
    _: KW_ONLY
    smoothing: float = 0.05

    def __post_init__(self) -> None:
        require_whole("n", self.n, 2)
        require_positive("smoothing", self.smoothing)

    @property
    @abstractmethod
    def _distribution(self) -> Proportions:
        """The distribution of a document's proportions."""

    def __call__(self, counts: MatrixLike, observed: bool = True) -> Callable[[], object] | None:
        """Run the NumPyro model. With `observed=False` only the documents' lengths are used.

        Outside every NumPyro handler, the call returns the model bound to these counts.
        """
        matrix = Vocabulary.learn(counts).read(counts)
        require_room_for_model(*matrix.shape)
        if not is_traced():
            return lambda: self(counts, observed)
        backend.require_usable()
        with backend.NUMPYRO_LOCK:
            of_topic = dist.Dirichlet(jnp.full(matrix.shape[1], float(self.smoothing)))
            topics = numpyro.sample("topics", of_topic.expand([self.n]).to_event(1))
            documents = numpyro.plate("document", matrix.shape[0])
            proportions = self._distribution(documents)
            with documents:
                sample_counts(matrix, proportions @ topics, observed)
        return None

    def fit(
        self,
        counts: MatrixLike,
        seed: int = 0,
        *,
        engine: Engine = _DEFAULT_ENGINE,
        words: Iterable[Hashable] | None = None,
        progress: bool | None = None,
    ) -> TopicFit:
        """Fit the model to a corpus.

        Args:
            counts: Documents by words: an array, a frame or a sparse matrix.
            seed: The same seed gives the same fit, whatever the order of the documents.
            engine: `EM`, whose tolerance is here in nats per word; or for a small corpus `SVI()`
                or `NUTS()`.
            words: The columns' names, if `counts` is not a frame.
            progress: Whether to show a progress bar. None shows one if the run is long.
        """
        if isinstance(seed, Engine):
            raise TypeError(f"Pass the engine by name: fit(counts, engine={seed.name}).")
        require_whole("seed", seed, 0)
        _require_supported(engine)
        vocabulary = Vocabulary.learn(counts, words)
        matrix = vocabulary.read(counts)
        rows = canonical_order(matrix)
        rows = rows[np.diff(matrix.indptr)[rows] > 0]
        if len(rows) < self.n:
            raise ValueError(
                f"{self} needs at least {self.n} documents that are not empty, and counts has "
                f"{len(rows)}. Ask for fewer topics."
            )
        posterior, outcome = self._run(matrix[rows], engine, np.random.default_rng(seed), progress)
        for message in outcome.warnings:
            warn(message)
        state = TopicFitState(
            title=repr(self),
            engine=engine,
            vocabulary=vocabulary,
            posterior=posterior,
            outcome=outcome,
            labels=document_labels(counts),
            rows=rows,
            lengths=matrix.sum(axis=1),
            seen=matrix.sum(axis=0) > 0,
            counts=matrix,
        )
        return TopicFit(state)

    def _run(
        self, counts: Counts, engine: Engine, rng: np.random.Generator, progress: bool | None
    ) -> tuple[TopicPosterior, Outcome]:
        distribution = self._distribution
        smoothing = float(self.smoothing)
        num_documents, num_words = counts.shape
        require_memory(
            _STATE_COPIES * self.n * (2 * num_documents + num_words + self.n) + 8 * counts.nnz,
            f"Fitting {self.n:,} topics to {counted(num_documents, 'document')} and "
            f"{num_words:,} words",
            "Use fewer topics, leave out rare words, or fit a sample and transform the rest.",
        )
        if not isinstance(engine, EM):
            backend.require_usable()
            sampling.require_small(self.n, counts, engine)
        settings = engine if isinstance(engine, EM) else _DEFAULT_ENGINE
        with progress_bar("EM", None, progress) as bar:
            corpus = Corpus(counts, smoothing, bar)
            estimate, ascent = find_mode(
                distribution, corpus, settings.max_steps, settings.tolerance, rng
            )
        if not isinstance(engine, EM):
            with jax.enable_x64(True):
                target = sampling.TopicTarget.around(estimate, distribution, counts, smoothing)
                chains, outcome = sampling.sample(target, engine, rng, progress)
            return Sampled(distribution, chains), outcome
        reason = ascent.stop_reason
        warnings = []
        if reason != StopReason.CONVERGED:
            setting = "max_steps" if reason == StopReason.STEP_LIMIT else "tolerance"
            warnings.append(f"EM did not converge ({reason}). Raise {setting}.")
        outcome = Outcome(
            stop_reason=reason,
            history=np.array(ascent.history),
            log_evidence=estimate.log_evidence,
            warnings=tuple(warnings),
        )
        return Variational(distribution, estimate, corpus.lengths), outcome


def _require_supported(engine: Engine) -> None:
    if not isinstance(engine, EM | SVI | NUTS):
        raise TypeError(f"A topic model's engine must be EM(), SVI() or NUTS(), not {engine!r}.")
    if not engine.uses_hyperprior:
        raise ValueError(
            "A topic model needs its hyperprior, without which an unseen word would be "
            "impossible. Give the model a small smoothing instead."
        )
    if isinstance(engine, EM) and engine.solver:
        raise ValueError("A topic model has one solver, of its own. Leave solver= out.")
    if isinstance(engine, SVI) and (engine.batch_size or engine.guide):
        raise ValueError(
            "A topic model's SVI takes no batch_size or guide. For a large corpus use EM, and "
            "for a guide of your own run NumPyro's SVI on model(counts)."
        )


@dataclass(frozen=True)
class LDA(TopicModel):
    """Latent Dirichlet allocation: a document's proportions are Dirichlet(concentration).

    The concentration of each topic is learned. Topics can only compete for a document; to learn
    which go together, use `CorrelatedTopics`.

    Args:
        n: The number of topics.
        smoothing: The count that each topic starts with for each word. More gives flatter topics.

    Example:
        >>> counts = [[9, 5, 0, 0], [7, 4, 0, 0], [8, 3, 1, 0], [0, 0, 3, 6], [0, 0, 2, 7]]
        >>> fit = LDA(2).fit(counts, words=["oil", "barrel", "crop", "wheat"])
        >>> fit.top_words(2).to_numpy().T.tolist()
        [['oil', 'barrel'], ['wheat', 'crop']]
    """

    @property
    def _distribution(self) -> Proportions:
        return DirichletProportions(int(self.n))


@dataclass(frozen=True)
class CorrelatedTopics(TopicModel):
    """The correlated topic model: a document's log proportions are N(mean, covariance).

    It learns which topics go together. A step costs n³ more per document than `LDA`'s.

    Args:
        n: The number of topics.
        smoothing: The count that each topic starts with for each word. More gives flatter topics.
    """

    @property
    def _distribution(self) -> Proportions:
        return LogisticNormalProportions(int(self.n))
