"""The OpenVINO engine. Only this package imports OpenVINO."""

import sys

# Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
