"""Loops, changing shapes and small steps, from an empty cache. Each maker gives step(number)."""

import itertools
import statistics
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from contenders import Contender
from timing import Session, print_head, print_row, workers

STEPS = 24
TURN = 4
"""The steps that one contender runs before the other does."""

Step = Callable[[int], object]


def training(
    contender: Contender,
    model: nn.Module,
    batch: Callable[[int], Iterable[Tensor]],
    loss_of: Callable[..., Tensor],
) -> Step:
    model.to(contender.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=contender.fused)

    def step(number: int) -> float:
        loss = loss_of(*(tensor.to(contender.device) for tensor in batch(number)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def llama(layers: int, hidden: int, inner: int, vocabulary: int, use_cache: bool) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=6,
        num_key_value_heads=2,
        pad_token_id=0,
        use_cache=use_cache,
    )
    return transformers.LlamaForCausalLM(config)


def lstm(contender: Contender, length: int = 100) -> Step:
    model = nn.LSTM(64, 128, 2, batch_first=True)
    batch = lambda _: [torch.randn(32, length, 64)]  # noqa: E731
    return training(contender, model, batch, lambda x: model(x)[0].square().mean())


def packed_gru(contender: Contender) -> Step:
    model = nn.GRU(64, 128, bidirectional=True)

    def loss_of(x: Tensor) -> Tensor:
        lengths = torch.randint(len(x) // 2, len(x) + 1, (32,))
        return model(pack_padded_sequence(x, lengths, enforce_sorted=False))[1].square().mean()

    return training(contender, model, lambda i: [torch.randn(40 + i * 7 % 50, 32, 64)], loss_of)


def cell_loop(contender: Contender) -> Step:
    cell = nn.LSTMCell(32, 64)

    def loss_of(x: Tensor) -> Tensor:
        state = cell(x[0])
        for row in x[1:]:
            state = cell(row, state)
        return state[0].square().mean()

    return training(contender, cell, lambda _: [torch.randn(60, 16, 32)], loss_of)


def solver(contender: Contender, length: int = 48) -> Step:
    field = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))

    def loss_of(x: Tensor) -> Tensor:
        for _ in range(length):
            x = x + 0.02 * field(x + 0.01 * field(x))
        return x.square().mean()

    return training(contender, field, lambda _: [torch.randn(32, 16)], loss_of)


def springs(contender: Contender) -> Step:
    constants = nn.ParameterList([torch.rand(16), torch.rand(16)])

    def loss_of(x: Tensor, speed: Tensor) -> Tensor:
        stiffness, friction = constants
        for _ in range(100):
            speed = speed + 0.01 * (0.1 * x.sin() - stiffness * x - friction * speed)
            x = x + 0.01 * speed
        return x.square().mean()

    return training(contender, constants, lambda _: torch.randn(2, 32, 16), loss_of)


def tagger(contender: Contender) -> Step:
    emit, moves = nn.Linear(32, 12), nn.ParameterList([torch.randn(12, 12)])

    def loss_of(words: Tensor) -> Tensor:
        scores, *later = emit(words)
        for row in later:
            scores = (scores[:, :, None] + moves[0]).logsumexp(1) + row
        return scores.logsumexp(1).mean()

    batch = lambda i: [torch.randn(30 + i * 7 % 30, 16, 32)]  # noqa: E731
    return training(contender, nn.ModuleList([emit, moves]), batch, loss_of)


def sinkhorn(contender: Contender) -> Step:
    model = nn.Linear(8, 8)

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        costs = (model(x)[:, None] - y).square().sum(-1)
        weights, rows = (-costs / 20).exp(), torch.ones_like(costs[:, 0])
        for _ in range(50):
            columns = 1 / (weights.T @ rows)
            rows = 1 / (weights @ columns)
        return (rows[:, None] * weights * columns * costs).sum()

    return training(contender, model, lambda _: torch.randn(2, 32, 8), loss_of)


def physics(contender: Contender) -> Step:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(32, 32), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))

    def loss_of(x: Tensor) -> Tensor:
        u = model(x.requires_grad_())[:, 0]
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (slope[:, 1] + u * slope[:, 0] - 0.01 * bend[:, 0]).square().mean()

    return training(contender, model, lambda _: [torch.rand(256, 2)], loss_of)


def tiny_encoder(contender: Contender) -> Step:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 2)
    batch = lambda i: [torch.randn(4, 10 + i, 32)]  # noqa: E731
    return training(contender, model, batch, lambda x: model(x).square().mean())


def graph(contender: Contender) -> Step:
    layer = nn.Linear(64, 64)

    def batch(number: int) -> list[Tensor]:
        nodes = 5000 + 37 * number
        return [torch.randn(nodes, 64), *torch.randint(nodes, (2, 10 * nodes))]

    def loss_of(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        messages = layer(x).index_select(0, sources)
        places = targets[:, None].expand_as(messages)
        return torch.zeros_like(x).scatter_add_(0, places, messages).square().mean()

    return training(contender, layer, batch, loss_of)


def speech(contender: Contender) -> Step:
    recurrent, head = nn.LSTM(40, 64, bidirectional=True), nn.Linear(128, 30)

    def batch(number: int) -> list[Tensor]:
        return [torch.randn(60 + 3 * number, 8, 40), torch.randint(1, 30, (8, 10 + number % 4))]

    def loss_of(frames: Tensor, labels: Tensor) -> Tensor:
        scores = head(recurrent(frames)[0]).log_softmax(-1)
        return nn.functional.ctc_loss(scores, labels, [len(frames)] * 8, [labels.size(1)] * 8)

    return training(contender, nn.ModuleList([recurrent, head]), batch, loss_of)


def images(contender: Contender) -> Step:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), *head)

    def batch(number: int) -> list[Tensor]:
        return [torch.randn(8, 3, 48 + number, 96 - number), torch.randint(10, (8,))]

    return training(contender, model, batch, lambda x, y: nn.functional.cross_entropy(model(x), y))


def padded(contender: Contender) -> Step:
    config = transformers.BertConfig(
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model = transformers.BertForSequenceClassification(config)

    def batch(number: int) -> list[Tensor]:
        length = 48 + number * 29 % 80
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (8, 1))
        return [torch.randint(30_000, mask.shape), mask.long(), torch.randint(2, (8,))]

    return training(contender, model, batch, lambda ids, mask, y: model(ids, mask, labels=y).loss)


def generate(contender: Contender) -> Step:
    model = llama(4, 384, 1024, 8000, use_cache=True).to(contender.device).eval()

    def step(number: int) -> object:
        ids = torch.randint(3, 8000, (4, 16 + number)).to(contender.device)
        tokens = {"min_new_tokens": 24, "max_new_tokens": 24}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **tokens).tolist()

    return step


def tiny_generate(contender: Contender) -> Step:
    model = llama(2, 96, 192, 256, use_cache=True).eval().to(contender.device)
    options = {"do_sample": True, "min_new_tokens": 16, "max_new_tokens": 16}

    def step(number: int) -> Tensor:
        ids = torch.randint(3, 256, (8, 8 + number % 4)).to(contender.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()

    return step


def policy(contender: Contender) -> Step:
    model = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )

    def loss_of(states: Tensor) -> Tensor:
        with torch.no_grad():
            actions = torch.tensor([model(state).argmax(-1).tolist() for state in states])
        chances = torch.distributions.Categorical(logits=model(states))
        return -chances.log_prob(actions.to(states.device)).mean()

    return training(contender, model, lambda _: [torch.randn(128, 4, 4)], loss_of)


def actor(contender: Contender) -> Step:
    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 12))

    def choices(states: Tensor) -> torch.distributions.Normal:
        mean, spread = model(states).chunk(2, -1)
        return torch.distributions.Normal(mean, spread.exp())

    def loss_of(states: Tensor) -> Tensor:
        with torch.no_grad():
            actions = torch.stack([choices(state).sample().cpu() for state in states])
        return -choices(states).log_prob(actions.to(states.device)).mean()

    return training(contender, model, lambda _: [torch.randn(32, 8, 17)], loss_of)


def reinforce(contender: Contender) -> Step:
    model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(-1))

    def loss_of(states: Tensor, returns: Tensor) -> Tensor:
        chosen = []
        for state in states:
            chances = torch.distributions.Categorical(model(state))
            action = chances.sample()
            chosen.append(chances.log_prob(action))
            action.item()
        return -(torch.cat(chosen) * returns).sum()

    batch = lambda i: [torch.randn(40 + i, 1, 4), torch.randn(40 + i)]  # noqa: E731
    return training(contender, model, batch, loss_of)


def q_learning(contender: Contender) -> Step:
    model = nn.Sequential(
        nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)
    )

    def batch(_: int) -> list[Tensor]:
        return [*torch.randn(2, 128, 8), torch.randint(4, (128, 1)), torch.randn(128)]

    def loss_of(states: Tensor, following: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        with torch.no_grad():
            model(states[:1]).argmax().item()
            targets = rewards + 0.99 * model(following).max(1).values
        return nn.functional.smooth_l1_loss(model(states).gather(1, actions)[:, 0], targets)

    return training(contender, model, batch, loss_of)


def bags(contender: Contender) -> Step:
    table, head = nn.EmbeddingBag(5000, 32), nn.Linear(32, 10)

    def batch(number: int) -> list[Tensor]:
        offsets = torch.randint(16, (256,)).cumsum(0)
        indices = torch.randint(5000, (int(offsets[-1]) + number,))
        return [indices, offsets - offsets[0], torch.randint(10, (256,))]

    def loss_of(indices: Tensor, offsets: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(table(indices, offsets)), labels)

    return training(contender, nn.ModuleList([table, head]), batch, loss_of)


def perceptron(contender: Contender) -> Step:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    batch = lambda _: [torch.rand(64, 784), torch.randint(10, (64,))]  # noqa: E731
    return training(contender, model, batch, lambda x, y: nn.functional.cross_entropy(model(x), y))


def autoencoder(contender: Contender) -> Step:
    encode = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 40))
    decode = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 784), nn.Sigmoid())

    def loss_of(x: Tensor) -> Tensor:
        mean, log_variance = encode(x).chunk(2, -1)
        copy = decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return nn.functional.binary_cross_entropy(copy, x, reduction="sum") + divergence

    model = nn.ModuleList([encode, decode])
    return training(contender, model, lambda _: [torch.rand(64, 784)], loss_of)


def deep(contender: Contender, layers: int = 32) -> Step:
    model = llama(layers, 48, 64, 256, use_cache=False)
    batch = lambda _: [torch.randint(3, 256, (1, 16))]  # noqa: E731
    return training(contender, model, batch, lambda ids: model(ids, labels=ids).loss)


def mean_loss(contender: Contender) -> Step:
    model = nn.Linear(8, 2048)
    return training(contender, model, lambda _: [torch.randn(2048, 8)], lambda x: model(x).mean())


WORKLOADS: dict[str, Callable[..., Step]] = {
    maker.__name__: maker
    for maker in (
        lstm,
        packed_gru,
        cell_loop,
        solver,
        springs,
        tagger,
        sinkhorn,
        physics,
        tiny_encoder,
        graph,
        speech,
        images,
        padded,
        generate,
        tiny_generate,
        policy,
        actor,
        reinforce,
        q_learning,
        bags,
        perceptron,
        autoencoder,
        deep,
        mean_loss,
    )
}


def begin(session: Session, maker: Callable[..., Step], *sizes: int) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    step, numbers = maker(session.contender, *sizes), itertools.count()
    session.run = lambda: step(next(numbers))


def time_turn(session: Session) -> list[float]:
    return [session.time_once() for _ in range(TURN)]


def table(arguments: Namespace) -> None:
    print_head(
        f"Irregular workloads, {STEPS} steps",
        *("Workload", "Tuned eager, ms", "Speed of later steps", "Seconds lost in all"),
    )
    for name, maker in WORKLOADS.items():
        if arguments.rows and name not in arguments.rows:
            continue
        eager: list[float] = []
        ours: list[float] = []
        with workers(["tuned eager", "wholeop"]) as started:
            for worker in started.values():
                worker(begin, maker)
            for _ in range(STEPS // TURN):
                eager += started["tuned eager"](time_turn)
                ours += started["wholeop"](time_turn)
        speed = statistics.median(a / b for a, b in zip(eager[TURN:], ours[TURN:], strict=True))
        print_row(name, 1e3 * statistics.median(eager[TURN:]), speed, sum(ours) - sum(eager))
