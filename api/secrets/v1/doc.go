// Package secretsv1 holds the sources of secrets, which the proxy and the token server share.
package secretsv1
