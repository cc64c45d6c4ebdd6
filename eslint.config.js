import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import globals from 'globals';
import typescript from 'typescript-eslint';

const FAKEABLE = 'setTimeout clearTimeout setInterval clearInterval setImmediate queueMicrotask performance'.split(' ');
const USE_OWN_TIMERS = "Use base/timers.ts, which a test suite's fake timers leave alone.";

export default defineConfig(
  globalIgnores(['**/dist/', '**/build/']),
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  {
    files: ['**/*.ts'],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/no-confusing-void-expression': [
        'error',
        { ignoreArrowShorthand: true, ignoreVoidReturningFunctions: true },
      ],
      '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
      // Enums name the words, bits and offsets of shared memory, so they mix with numbers and with each other.
      '@typescript-eslint/no-unsafe-enum-comparison': 'off',
      '@typescript-eslint/no-unsafe-enum-assignment': 'off',
      '@typescript-eslint/prefer-literal-enum-member': 'off',
    },
  },
  {
    files: ['src/**/*.ts'],
    ignores: ['src/shared/base/timers.ts'],
    rules: {
      'no-restricted-globals': ['error', ...FAKEABLE.map((name) => ({ name, message: USE_OWN_TIMERS }))],
      'no-restricted-imports': ['error', { patterns: [{ regex: '^node:timers', message: USE_OWN_TIMERS }] }],
    },
  },
);
