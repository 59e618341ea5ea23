"""Full-step graphs, which capture a decode step with its sampling, and multi-step scheduling.

The platform imports this module while vLLM is still loading, so it must not import vLLM.
"""

SCHEDULER_CLASS_NAME = "vllm_plugin.steps.scheduler.MultiStepScheduler"
SPECULATIVE_SCHEDULER_CLASS_NAME = "vllm_plugin.steps.speculative_scheduler.SpeculativeScheduler"
RECURRENT_SCHEDULER_CLASS_NAME = "vllm_plugin.steps.recurrent_scheduler.RecurrentStateScheduler"
