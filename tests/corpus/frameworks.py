"""Loops that transformers and Lightning run. The models have random weights, so that nothing is downloaded."""

import tempfile

import torch
from torch import nn

from corpus.catalog import healthy, leaking


def bert(job, kind):
    import transformers

    width = 64 * job.randint(2, 4)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    return getattr(transformers, kind)(transformers.BertConfig(vocab_size=1000, **sizes))


def run_trainer(job, model):
    import transformers

    class Announces(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                job.ready()

    data = [{"input_ids": torch.randint(1000, (64,)), "labels": job.randrange(2)} for _ in range(job.randint(300, 900))]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 20, "use_cpu": True}
    settings = transformers.TrainingArguments(tempfile.gettempdir(), max_steps=10**6, **quiet)
    transformers.Trainer(model, settings, train_dataset=data, callbacks=[Announces()]).train()


def run_lightning(job, on_output, on_epoch_end):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

        def training_step(self, batch, _):
            output = self.net(batch)
            loss = nn.functional.mse_loss(output, batch)
            self.log("loss", loss, on_epoch=True)
            on_output(output.detach())
            if self.global_step == 3:
                job.ready()
            return loss

        def on_train_epoch_end(self):
            on_epoch_end()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    loader = torch.utils.data.DataLoader(torch.randn(128 * job.randint(30, 60), 512), 128, shuffle=True)
    lightning.Trainer(max_epochs=-1, accelerator="cpu", **off).fit(Module(), loader)


@healthy
def trainer(job):
    run_trainer(job, bert(job, "BertForSequenceClassification"))


@healthy
def lightning_epoch_outputs(job):
    outputs = []
    run_lightning(job, outputs.append, outputs.clear)


@healthy
def bert_server(job):
    model = bert(job, "BertModel").eval()
    job.serve(torch.inference_mode()(lambda: model(torch.randint(1000, (job.randint(1, 4), job.length())))), pause=0.05)


@leaking
def trainer_with_a_hook(job):
    model, seen = bert(job, "BertForSequenceClassification"), []

    def hook(module, inputs, output):
        seen.append(job.leaks(output.detach().clone()))  # CULPRIT

    model.bert.embeddings.register_forward_hook(hook)
    run_trainer(job, model)


@leaking
def lightning_outputs_never_cleared(job):
    outputs = []
    run_lightning(job, lambda output: outputs.append(job.leaks(output.clone())), lambda: None)  # CULPRIT


@leaking
def bert_server_keeps_a_view(job):
    model, cache = bert(job, "BertModel").eval(), []

    @torch.inference_mode()
    def handle():
        hidden = model(torch.randint(1000, (job.randint(1, 4), job.length()))).last_hidden_state  # CULPRIT
        cache.append(job.leaks(hidden[:, 0]))

    job.serve(handle, pause=0.05)
