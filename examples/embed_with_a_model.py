"""Run a sentence encoder over a dataset, publish its vectors as an annotation, and search them with SQL.

Needs `pip install transformers torch`, and downloads all-MiniLM-L6-v2 (90 MB, Apache-2.0).
"""

import tempfile

import torch
from transformers import AutoModel, AutoTokenizer

import mldpfs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TICKETS = [
    "I was charged twice for my order",
    "The parcel has not arrived after three weeks",
    "The app crashes whenever I open the camera",
    "I cannot remember my password",
    "Do you have these shoes in a larger size?",
    "Please stop sending me newsletters",
]
QUESTIONS = ["a duplicate payment", "late delivery", "locked out of my account"]

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()


@torch.inference_mode()
def compute_embeddings(batch: dict) -> dict:
    tokens = tokenizer(batch["text"], padding=True, truncation=True, return_tensors="pt")
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return {"vector": torch.nn.functional.normalize(sums)}


with tempfile.TemporaryDirectory() as store:
    for name, texts in {"tickets": TICKETS, "questions": QUESTIONS}.items():
        dataset = mldpfs.open(mldpfs.write({"id": range(len(texts)), "text": texts}, name, key="id", store=store))
        vectors = dataset.map(compute_embeddings, f"{name}:minilm", columns=["text"], batch_size=64, message=MODEL)
        mldpfs.package(f"embedded-{name}", dataset.ref, vectors)

    nearest = mldpfs.query(
        """
        SELECT q.text AS question, arg_max(t.text, array_inner_product(q.vector, t.vector)) AS ticket
        FROM 'embedded-questions' q, 'embedded-tickets' t GROUP BY question ORDER BY question
        """,
        store=store,
    )
    for row in nearest.to_pylist():
        print(f"{row['question']} -> {row['ticket']}")
