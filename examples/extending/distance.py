"""A model whose answer is the class with the lowest output."""

from eclad_rapids.tasks.classification import Classification, ClassifierHead


class DistanceHead(ClassifierHead):
    def as_logits(self, output):
        return -output


class Distance(Classification):
    head = DistanceHead
    words = Classification.words._replace(odds="lead in closeness")


TASK = Distance
