"""JupyterLab, which says what to do about a notebook whose framework is not set up.

Without a kernel of the notebook's name, it would choose another, and save that in the notebook.
"""

from __future__ import annotations

import os
from typing import Any

from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from jupyterlab.labapp import LabApp


class Kernels(AsyncMappingKernelManager):
    async def start_kernel(self, **options: Any) -> str:
        name = options.get("kernel_name") or self.default_kernel_name
        if framework := self.kernel_spec_manager.get_kernel_spec(name).metadata.get("needs"):
            command = os.environ["HVDBOOK_LAB_COMMAND"].format(framework=framework)
            raise RuntimeError(
                f"This notebook needs {framework}, which is not set up. "
                f"Stop JupyterLab, and start it again with: {command}"
            )
        return await super().start_kernel(**options)


if __name__ == "__main__":
    LabApp.serverapp_config["kernel_manager_class"] = Kernels
    LabApp.launch_instance()
