"""Fine-tune a small model on conversations with Trainer. Only the assistant's tokens count in the loss.

python fine_tune_chat_model.py
"""

import calendar

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import mldpfs
from mldpfs.loaders.torch import StreamingDataset
from mldpfs.loaders.transformers import StreamingTrainer

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

years = range(1990, 2030)
conversations = [
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Is {year} a leap year?"},
        {"role": "assistant", "content": "Yes, it is." if calendar.isleap(year) else "No, it is not."},
    ]
    for year in years
]
splits = ["test" if year % 5 == 0 else "train" for year in years]
mldpfs.write({"id": years, "messages": conversations, "split": splits}, "chats", key="id")
mldpfs.tokenize_column("chats", "chats:tokens", tokenizer, chat=True)
ref = mldpfs.package("chats-tokens", "chats", "chats:tokens")

# Best fit cuts no conversation, and the layout keeps each from attending to its neighbours.
pack = mldpfs.Pack(["input_ids", "labels"], 96, strategy="best_fit", overlong="raise", layout="transformers")
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
trainer = StreamingTrainer(
    model=LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),  # or AutoModelForCausalLM.from_pretrained
    args=TrainingArguments("chat-model", num_train_epochs=2, learning_rate=0.05, save_steps=4, report_to="none"),
    train_dataset=StreamingDataset(ref, batch_size=2, global_batch_size=4, split="train", shuffle=True, pack=pack),
    eval_dataset=StreamingDataset(ref, batch_size=2, split="test", pack=pack),
)
initial_loss = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=get_last_checkpoint("chat-model"))
print(f"test loss: {initial_loss:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")
