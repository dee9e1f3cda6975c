"""LangChain's own suites on Granite, in process and through llama-server, with nothing steered."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from turnchain.langchain import ChatLlamaCpp

pytestmark = pytest.mark.trained


class Settings:
    chat_model_class = property(lambda self: ChatLlamaCpp)
    chat_model_params = property(lambda self: {**self.source, "n_ctx": 2048, "temperature": 0})
    has_tool_calling = has_tool_choice = has_structured_output = supports_json_mode = property(lambda self: True)
    supports_model_override = property(lambda self: False)


class TestUnit(Settings, ChatModelUnitTests):
    @pytest.fixture(autouse=True)
    def _source(self, granite_path):
        self.source = {"model_path": granite_path}


class TestIntegration(Settings, ChatModelIntegrationTests):
    @pytest.fixture(autouse=True)
    def _source(self, granite_source):
        self.source = granite_source
