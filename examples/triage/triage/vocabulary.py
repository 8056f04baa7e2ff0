"""Words in English, Spanish, German and French, in lower case and without accents."""

from triage.tickets import Queue


def _parse_words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


TOPICS: dict[Queue, frozenset[str]] = {
    "account": _parse_words(
        "account password login username profile hacked",
        "cuenta contrasena konto passwort compte identifiant",
    ),
    "billing": _parse_words(
        "invoice bill charge charged payment refund receipt subscription card",
        "factura cobro pago reembolso tarjeta rechnung zahlung erstattung karte",
        "facture paiement remboursement carte",
    ),
    "technical": _parse_words(
        "app error crash bug website server outage battery device screen",
        "aplicacion fallo bateria fehler absturz webseite akku erreur application batterie",
    ),
    "shipping": _parse_words(
        "parcel package delivery courier tracking shipment shipping",
        "paquete entrega envio paket lieferung sendung colis livraison",
    ),
}
HIGH_STAKES = _parse_words(
    "hacked stolen fraud unauthorised unauthorized stranger outage smoke fire burning swollen",
    "injured insulin medication robada fraude humo gestohlen betrug rauch piratage fumee",
)
REFUND = _parse_words("refund reembolso erstattung remboursement")
NEGATIONS = _parse_words("no not never without don't isn't wasn't kein keine nicht sin pas sans")
KNOWN = HIGH_STAKES.union(*TOPICS.values())
