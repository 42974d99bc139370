import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(60)]


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    """Saves a tiny random encoder, whose words are w0 to w59. Returns its folder and itself."""

    def encoder_folder(kind, pooling="cls_token", dtype=torch.float32, **more):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
        ids = {"vocab_size": 64, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
        config = transformers.AutoConfig.for_model(
            kind, **{"num_hidden_layers": 2, **sizes, **ids, **more}
        )
        model = transformers.AutoModel.from_config(config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.named_parameters():
            is_gain = "norm.weight" in name.lower()
            weight.data = torch.randn(weight.shape, generator=generator) * 0.1 + is_gain
            weight.data = weight.data.to(dtype)
        folder = tmp_path_factory.mktemp(kind)
        model.save_pretrained(folder)
        vocabulary = {word: at for at, word in enumerate(["?", "[PAD]", "[CLS]", "[SEP]", *WORDS])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
        return folder, model.float()

    return encoder_folder
