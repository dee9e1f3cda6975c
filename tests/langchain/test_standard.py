"""LangChain's own suites, on the real model, in process and through llama-server."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from turnchain.cli.starter import starter_model
from turnchain.langchain import ChatLlamaCpp


class Settings:
    chat_model_class = property(lambda self: ChatLlamaCpp)
    chat_model_params = property(lambda self: {"model_path": str(starter_model()), "n_ctx": 1024, "prepare": False})
    has_tool_calling = has_tool_choice = has_structured_output = supports_json_mode = property(lambda self: True)
    supports_model_override = property(lambda self: False)


class TestUnit(Settings, ChatModelUnitTests):
    pass


class TestInProcess(Settings, ChatModelIntegrationTests):
    pass


class TestServer(TestInProcess):
    chat_model_params = property(lambda self: {"base_url": self.url})

    @pytest.fixture(autouse=True, scope="class")
    def _server(self, request, server):
        request.cls.url = server.url
