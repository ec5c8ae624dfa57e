// Swagger UI, with the console's key and a picker that takes several files at once.

import { call, key } from "./api.js";
import { byId, element } from "./page.js";

// Swagger UI fills a list that is empty or was reset with the word "string", which is no file.
const filePicker = ({ React, Im }) => ({ value, disabled, onChange }) => {
  const input = React.useRef();
  const hasFiles = Im.List.isList(value) && value.some((each) => each instanceof File);
  React.useEffect(() => {
    if (!hasFiles) input.current.value = "";
    if (!hasFiles && (value?.size ?? value?.length)) onChange(Im.List());
  });
  return React.createElement("input", {
    ...{ type: "file", multiple: true, disabled, ref: input },
    onChange: ({ target }) => onChange(Im.List([...target.files])),
  });
};

const imageBodies = () => ({
  wrapComponents: {
    JsonSchema_array(Original, system) {
      const Picker = filePicker(system);
      return (props) => system.React.createElement(props.schema.getIn(["items", "format"]) === "binary" ? Picker : Original, props);
    },
  },
  statePlugins: {
    oas3: {
      wrapActions: {
        // Swagger UI would keep the old body, and show a form's inner state as the text of a JSON body.
        setRequestContentType: (original, { oas3Actions, oas3Selectors }) => ({ value, pathMethod }) => {
          const before = oas3Selectors.requestContentType(...pathMethod);
          if (before && before !== value) {
            oas3Actions.setRetainRequestBodyValueFlag({ value: false, pathMethod });
            oas3Actions.setRequestBodyValue({ value: undefined, pathMethod });
          }
          return original({ value, pathMethod });
        },
      },
    },
  },
});

async function draw() {
  try {
    const text = await (await call("openapi.json")).text();
    // A link cannot send the key, so with a key it leads to the copy that the page has fetched.
    if (key()) byId("document").href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    byId("document").hidden = false;
    const page = SwaggerUIBundle({
      spec: { ...JSON.parse(text), servers: [{ url: new URL(".", location).href.replace(/\/$/, "") }] },
      domNode: byId("reference"),
      plugins: [imageBodies],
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
