// Starts the console. Each of these modules attaches itself to its part of the page.

import "./csv.js";
import "./inputs.js";
import "./keys.js";
import { poll } from "./health.js";

poll();
