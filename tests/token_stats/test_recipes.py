"""The recipes of docs/post-training.md against their unfused forms."""

import pytest
import torch
import torch.nn.functional as F
from cases import arguments
from helpers import examples_of
from reference import assert_as_accurate, results

*DEFINITIONS, WITH_TRANSFORMERS = examples_of("docs/post-training.md")


@pytest.fixture
def recipes():
    names = {}
    exec("\n".join(DEFINITIONS), names)
    return names


def policy(input, linear_weight, temperature=1.0):
    logits = F.linear(input, linear_weight)
    return torch.distributions.Categorical(
        logits=logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    )


def unfused_grpo(input, linear_weight, index, advantages, old, reference, temperature):
    live = index != -100
    distribution = policy(input[live], linear_weight, temperature)
    log_prob, advantage = distribution.log_prob(index[live]), advantages[live.nonzero()[:, 0]]
    ratio, reference_ratio = (log_prob - old[live]).exp(), (reference[live] - log_prob).exp()
    clipped = torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    divergence = reference_ratio - reference_ratio.log() - 1
    return (0.04 * divergence - clipped * advantage - 0.01 * distribution.entropy()).mean()


def dpo_of_logits(logits, index, reference):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    rewards = 0.1 * (-F.cross_entropy(logits.mT, index, reduction="none").sum(1) - reference)
    return -rewards.view(2, -1).log_softmax(0)[0].mean()


def unfused_dpo(input, linear_weight, index, reference):
    return dpo_of_logits(F.linear(input, linear_weight), index, reference)


def unfused_distillation(input, linear_weight, index, probabilities):
    log_probs = policy(input, linear_weight).logits
    teacher = torch.zeros_like(log_probs).scatter_add(2, index.clamp(min=0), probabilities)
    return (teacher.xlogy(teacher) - teacher * log_probs).sum(2)[teacher.any(2)].mean()


def assert_recipe_matches(recipe, unfused, made):
    ours = results(lambda **made: recipe(*made.values()), made)
    eager, exact = results(unfused, made), results(unfused, made, dtype=torch.float64)
    for name in exact:
        assert_as_accurate(name, ours[name], eager[name], exact[name], made["input"].dtype)


def test_grpo(device, recipes):
    made = arguments(device, rows=(4, 9), hidden=32, ids=())
    with torch.no_grad():
        log_prob = policy(made["input"], made["linear_weight"], 0.7).log_prob(made["index"].clamp(min=0))
    old, reference = log_prob + 0.3 * torch.randn(2, 4, 9).to(device)  # far enough for both ends of the clip
    advantages = torch.tensor([1.5, -0.5, 0.0, -2.0], device=device)
    made |= {"advantages": advantages, "old": old, "reference": reference, "temperature": 0.7}
    assert_recipe_matches(recipes["grpo_loss"], unfused_grpo, made)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dpo(device, recipes, dtype):
    made = arguments(device, dtype, (6, 9), hidden=32, ids=())
    assert_recipe_matches(recipes["dpo_loss"], unfused_dpo, made | {"reference": 5 * torch.randn(6).to(device) - 50})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_distillation(device, recipes, dtype):
    made = arguments(device, dtype, (4, 9), hidden=32, ids=())
    with torch.no_grad():
        top, ids = policy(made["input"] + torch.randn_like(made["input"]) / 2, made["linear_weight"]).probs.topk(8)
    kept = torch.arange(8, device=device) < torch.randint(9, (4, 9, 1)).to(device)
    made |= {"index": ids.where(kept, -100), "probabilities": F.normalize(top * kept, 1, dim=2)}
    assert_recipe_matches(recipes["distillation_loss"], unfused_distillation, made)


def test_log_probs_of_a_top_k_sampler(device, recipes):
    def unfused(input, linear_weight, index, support, temperature):
        logits = F.linear(input, linear_weight) / temperature
        kept = torch.full_like(logits, -torch.inf).scatter(2, support, logits.gather(2, support))
        return kept.log_softmax(2).gather(2, index[..., None])[..., 0]

    made = arguments(device, rows=(4, 9), hidden=32, ids=())
    support = F.linear(made["input"], made["linear_weight"]).topk(8).indices
    made |= {"index": support[..., 2], "support": support, "temperature": 0.7}
    assert_recipe_matches(recipes["sampled_log_probs"], unfused, made)


def test_a_teachers_whole_vocabulary(device, recipes):
    def unfused(input, linear_weight, teacher_input, teacher_weight, index):
        models = policy(teacher_input, teacher_weight, 2.0), policy(input, linear_weight, 2.0)
        return 4 * torch.distributions.kl_divergence(*models)[index != -100].mean()

    made, teacher = (arguments(device, rows=(4, 9), hidden=width, ids=()) for width in (32, 48))
    index = made.pop("index")
    made |= {"teacher_input": teacher["input"].detach(), "teacher_weight": teacher["linear_weight"].detach()}
    assert_recipe_matches(recipes["teacher_loss"], unfused, made | {"index": index})


def small_gemma(device, **adapter):
    from peft import LoraConfig, get_peft_model
    from transformers import Gemma2Config, Gemma2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Gemma2Config(vocab_size=50, num_hidden_layers=1, head_dim=8, initializer_range=3.0, **sizes)
    model = Gemma2ForCausalLM(config).to(device)
    get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_alpha=24, **adapter))
    return model


def test_grpo_has_the_log_probs_of_a_capped_models_sampler_and_trains_its_adapter(device, recipes):
    model, ids = small_gemma(device), torch.randint(50, (4, 7), device=device)
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sampler = torch.distributions.Categorical(logits=model(ids).logits / 0.7)
    old, advantages = sampler.log_prob(ids).detach(), torch.tensor([1.5, -0.5, 0.0, -2.0], device=device)
    # On policy, the ratio is one and the drift zero, but only if the recipe has the sampler's log-probs.
    expected = (-(sampler.log_prob(ids) - old).exp() * advantages[:, None] - 0.01 * sampler.entropy()).mean()

    operands = recipes["head_operands"](model.get_output_embeddings(), model.base_model(ids).last_hidden_state)
    found = recipes["grpo_loss"](
        *operands, ids, advantages, old, old, 0.7, softcap=model.config.final_logit_softcapping
    )
    assert len(adapter) == 2 and F.linear(*operands).max() > 30, "the cap matters"
    with_gradients = [(value, torch.autograd.grad(value, adapter)) for value in (found, expected)]
    torch.testing.assert_close(*with_gradients, rtol=1e-3, atol=1e-4)


def test_an_adapter_that_is_no_plain_lora_is_refused(recipes):
    with pytest.raises(TypeError, match="only plain LoRA"):
        recipes["head_operands"](small_gemma("cpu", use_dora=True).get_output_embeddings(), torch.zeros(3, 16))


@pytest.mark.download
def test_dpo_on_distilgpt2(recipes):
    exec(WITH_TRANSFORMERS, recipes)
    model, reference, labels = recipes["model"], recipes["reference_log_probs"], recipes["labels"][:, 1:]

    def unfused():
        return dpo_of_logits(model(**recipes["batch"]).logits[:, :-1], labels, reference)

    def with_gradient(value):
        adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return value.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(value, adapter)])

    ours, eager = with_gradient(recipes["dpo_loss"](*recipes["operands"](), reference)), with_gradient(unfused())
    model.double()
    exact = with_gradient(unfused())
    assert ours[0] < recipes["loss"] < 0.6, "the loss starts at ln 2 and falls"
    assert ours[0].item() == pytest.approx(exact[0].item(), rel=1e-4)
    assert_as_accurate("gradient", ours[1], eager[1], exact[1], torch.float32)
