// Swagger UI, with the console's key and a picker that takes several files at once.

import { call, key } from "./api.js";
import { byId, element } from "./page.js";

const severalFiles = () => ({
  wrapComponents: {
    JsonSchema_array: (Original, { React, Im }) => (props) =>
      props.schema.getIn(["items", "format"]) === "binary"
        ? React.createElement("input", {
            type: "file",
            multiple: true,
            disabled: props.disabled,
            onChange: ({ target }) => props.onChange(Im.List([...target.files])),
          })
        : React.createElement(Original, props),
  },
});

async function draw() {
  try {
    const spec = await (await call("openapi.json")).json();
    const page = SwaggerUIBundle({
      spec: { ...spec, servers: [{ url: new URL(".", location).href.replace(/\/$/, "") }] },
      domNode: byId("reference"),
      plugins: [severalFiles],
      tryItOutEnabled: true,
      displayRequestDuration: true,
      defaultModelsExpandDepth: 0,
      validatorUrl: null,
      onComplete: () => key() && page.preauthorizeApiKey("header", key()),
    });
  } catch (error) {
    if (error.code !== "unauthorized") byId("reference").replaceChildren(element("p", "problem", error.message));
  }
}

byId("key-form").addEventListener("submit", draw);
draw();
