"""Fine-tunes distilgpt2 on the lines of a text file, with LoRA and Hugging Face's Trainer.

    kilter run --workers 2 --out job -- python lora.py notes.txt adapter

Only the import of Trainer differs from the script without Kilter.
"""

import sys
from pathlib import Path

import peft
import transformers

from kilter.transformers import Trainer

NAME = "distilbert/distilgpt2"
text, output = sys.argv[1:]

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
lines = [line for line in Path(text).read_text().splitlines() if line.strip()]
records = [tokenizer(line, truncation=True, max_length=128) for line in lines]
held_out = max(1, len(records) // 10)

model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))

trainer = Trainer(
    model,
    transformers.TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,  # The workers share these batches.
        learning_rate=3e-3,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    ),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=records[held_out:],
    eval_dataset=records[:held_out],
)
trainer.train()
trainer.save_model()
trainer.save_state()
