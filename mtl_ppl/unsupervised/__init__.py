"""Documents as tasks: topic models, and online novelty detection (Zhang 2006, chapter 9).

The names exported here are public. Every submodule is private.
"""

from mtl_ppl.unsupervised._novelty.detection import detection_cost
from mtl_ppl.unsupervised._novelty.detector import Detector, NoveltyDetector
from mtl_ppl.unsupervised._topics.fit import TopicFit
from mtl_ppl.unsupervised._topics.model import LDA, CorrelatedTopics

__all__ = ["LDA", "CorrelatedTopics", "Detector", "NoveltyDetector", "TopicFit", "detection_cost"]
