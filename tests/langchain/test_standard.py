"""LangChain's own suites, on the real model, in process and through llama-server."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from tests.support.samples import BRIEF
from turnchain.cli.starter import starter_model
from turnchain.langchain import ChatLlamaCpp

SAMPLING = {"n_ctx": 512, "temperature": 0, "model_kwargs": BRIEF}


class Settings:
    chat_model_class = property(lambda self: ChatLlamaCpp)
    chat_model_params = property(lambda self: {"model_path": str(starter_model()), "prepare": False, **SAMPLING})
    has_tool_calling = has_tool_choice = has_structured_output = supports_json_mode = property(lambda self: True)
    supports_model_override = property(lambda self: False)


class TestUnit(Settings, ChatModelUnitTests):
    pass


class TestInProcess(Settings, ChatModelIntegrationTests):
    @pytest.mark.xfail(reason="A 135M model with no tool training does not decide by itself to call a tool.")
    @pytest.mark.parametrize("model", [{}, {"output_version": "v1"}], indirect=True)
    def test_agent_loop(self, model):
        super().test_agent_loop(model)

    @pytest.mark.xfail(reason="A 135M model copies Japanese into an argument only now and then.")
    def test_unicode_tool_call_integration(self, model):
        super().test_unicode_tool_call_integration(model)


class TestServer(TestInProcess):
    chat_model_params = property(lambda self: {"base_url": self.url, **SAMPLING})

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def _server(cls, server):
        cls.url = server.url
