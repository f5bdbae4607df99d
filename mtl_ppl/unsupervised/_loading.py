"""From a saved document to the topic fit or detector that it describes."""

from mtl_ppl.storage.tables import Document
from mtl_ppl.unsupervised._novelty.detector import Detector
from mtl_ppl.unsupervised._schema import DOCUMENT
from mtl_ppl.unsupervised._topics.fit import TopicFit
from mtl_ppl.unsupervised._topics.state import TopicFitState


def from_document(document: Document) -> TopicFit | Detector:
    """Return what `TopicFit.save` or `Detector.save` wrote."""
    state = DOCUMENT.read(document)
    return TopicFit(state) if isinstance(state, TopicFitState) else Detector(state)
