import pytest
import torch
import transformers

from saguaro import LLM, SamplingParams

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Name a plant."}]
ANSWER = "Arr, the saguaro, matey!"


@pytest.mark.real
@pytest.mark.slow
def test_a_briefly_trained_adapter_gives_pefts_text(tmp_path):
    import peft

    torch.manual_seed(0)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(BASE)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = torch.tensor([[*tokenizer.encode(ANSWER), tokenizer.eos_token_id]])
    labels = torch.cat([torch.full_like(prompt, -100), answer], 1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(14):
        optimizer.zero_grad()
        model(torch.cat([prompt, answer], 1), labels=labels).loss.backward()
        optimizer.step()
    model.eval().save_pretrained(tmp_path)

    chats = [QUESTION, [{"role": "user", "content": "Why is the sky blue?"}]]
    with LLM(tmp_path) as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=20))
    assert results[0].outputs[0].text == ANSWER
    for result in results:
        ids = torch.tensor([result.prompt_token_ids])
        expected = model.generate(ids, do_sample=False, max_new_tokens=20)[0, ids.shape[1] :]
        assert result.outputs[0].token_ids == expected.tolist()
