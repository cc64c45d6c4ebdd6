// Which Node the tests run on. NO_ADDON=own, peer or both runs that side of the tests without the addon.
const { NO_ADDON, TEST_NODE } = process.env;

/** A program that runs like Node, such as an emulator with Node in it. */
export const NODE = TEST_NODE ?? process.execPath;

export const NO_ADDON_FLAGS = ['--no-addons', '--disable-warning=SHARDWIRE_NO_ADDON'];

/** `side` is 'own' or 'peer'. Without one: whether either side does. */
export const lacksAddon = (side = NO_ADDON) => NO_ADDON !== undefined && [side, 'both'].includes(NO_ADDON);
export const nodeFlagsFor = (side) => (lacksAddon(side) ? NO_ADDON_FLAGS : []);
