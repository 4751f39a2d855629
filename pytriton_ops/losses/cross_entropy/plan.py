"""The cross entropy of whole logits as kernel launches."""

from pytriton_ops.losses.cross_entropy.launches import Gradients, Scans
from pytriton_ops.losses.cross_entropy.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime.plan import Plan
from pytriton_ops.runtime.problem import TensorInfo


def forward(problem: ForwardProblem, plan: Plan) -> list[TensorInfo | None]:
    results, classes = [plan.new(spec) for spec in problem.results()], slice(0, problem.classes)
    if problem.rows:
        scans = Scans(problem, plan, [classes])
        scans.add(problem.logits, classes)
        scans.finish(results)
    return results


def backward(problem: BackwardProblem, plan: Plan) -> list[TensorInfo]:
    grad, classes = plan.new(*problem.results()), slice(0, problem.classes)
    if grad.elements:
        Gradients(problem, plan).write(problem.logits, classes, problem.width, grad)
    return [grad]
