"""Texts with the fields that they hold. They are model-written and model-labelled, and no prompt was tuned on them."""
# ruff: noqa: E501

import datetime
from typing import Literal

from pydantic import BaseModel, Field


class JobOffer(BaseModel):
    """A job advertisement."""

    role: str = Field(description="The job title")
    company: str = Field(description="The employer")
    city: str
    salary: int = Field(description="Yearly pay, as a whole number")
    remote: bool = Field(description="Whether working from home is allowed")


class Invoice(BaseModel):
    """An invoice."""

    number: str = Field(description="The invoice number")
    supplier: str = Field(description="Who sent it")
    total: float = Field(description="The amount due")
    currency: Literal["EUR", "USD", "GBP"]
    due: datetime.date = Field(description="The day by which it must be paid")


class Booking(BaseModel):
    """A restaurant booking."""

    guest: str = Field(description="The name that the table is under")
    restaurant: str
    people: int = Field(description="How many will come")
    weekday: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
    phone: str | None = Field(description="The guest's phone number, or null if none is given")


class CarAdvert(BaseModel):
    make: str
    model: str
    year: int
    kilometres: int
    colour: str


# Each text, and then its fields in the schema's order.
JOBS = """
Northwind is hiring a data analyst in Leeds. Pay is 42,000 a year, office only. | data analyst | Northwind | Leeds | 42000 | false
Join Fabrikam as a backend developer! Based in Porto, fully remote possible, 55k. | backend developer | Fabrikam | Porto | 55000 | true
Wanted: pastry chef for Maison Lune, Lyon. On site. Annual salary 31500. | pastry chef | Maison Lune | Lyon | 31500 | false
We at Tidewater need a technical writer. Our office is in Halifax, but you may work from home. 68,000. | technical writer | Tidewater | Halifax | 68000 | true
Role: nurse. Employer: Elmwood Clinic. Location: Dublin. Salary: 47000. Remote: no. | nurse | Elmwood Clinic | Dublin | 47000 | false
For 90000 a year, Orbital seeks a product manager, remote or in Austin. | product manager | Orbital | Austin | 90000 | true
A friend says Kestrel pays 38000 for a lab technician in Ghent, though you have to come in every day. | lab technician | Kestrel | Ghent | 38000 | false
Graphic designer needed at Inkwell (Bristol). Work from anywhere. We offer 36,500 per annum. | graphic designer | Inkwell | Bristol | 36500 | true
Harbor Freight Lines has an opening in Rotterdam for a crane operator at 44000, no home working. | crane operator | Harbor Freight Lines | Rotterdam | 44000 | false
Remote-first Solace, headquartered in Denver, offers 120,000 to a security engineer. | security engineer | Solace | Denver | 120000 | true
"""
INVOICES = """
Invoice 2026-118 from Baltic Paper: 412.50 EUR, due 2026-03-31. | 2026-118 | Baltic Paper | 412.5 | EUR | 2026-03-31
Please pay Redwood Tools $1,980 by May 4, 2026. Reference: invoice RT-77. | RT-77 | Redwood Tools | 1980 | USD | 2026-05-04
Thames Catering has sent bill no. 5531 for £86.20, payable by 9 January 2027. | 5531 | Thames Catering | 86.2 | GBP | 2027-01-09
Amount due: 15000 euros. Due date: 2026-12-01. Supplier: Alpen Bau. Invoice: AB/204. | AB/204 | Alpen Bau | 15000 | EUR | 2026-12-01
Reminder: invoice INV-0042 of Cloudnine, 29.99 US dollars, falls due on July 15, 2026. | INV-0042 | Cloudnine | 29.99 | USD | 2026-07-15
By 28 February 2026 we owe Moss Gardens 640 pounds sterling on invoice G19. | G19 | Moss Gardens | 640 | GBP | 2026-02-28
Vento Logistics, invoice V-3003, issued 2026-06-01, due 2026-06-30, total €2,310.75. | V-3003 | Vento Logistics | 2310.75 | EUR | 2026-06-30
Hi, attached is invoice 88 for 300 USD. Kindly settle by October 2, 2026. Best, Pixel Forge | 88 | Pixel Forge | 300 | USD | 2026-10-02
Subtotal £100, VAT £20, total £120. Oakley Print invoice P-612, pay by 2026-09-18. | P-612 | Oakley Print | 120 | GBP | 2026-09-18
Luma Energy wants 74.10 EUR before 21 April 2026 (invoice E55091). | E55091 | Luma Energy | 74.1 | EUR | 2026-04-21
"""
BOOKINGS = """
Table for four at Casa Verde on Friday, under Helen Park. Call 555-0141. | Helen Park | Casa Verde | 4 | Friday | 555-0141
This is Marco Bini. Could Sakura seat two of us on Tuesday? | Marco Bini | Sakura | 2 | Tuesday | null
Sunday lunch at The Anchor, party of 9, name Grace Obi, phone 555-0178. | Grace Obi | The Anchor | 9 | Sunday | 555-0178
Please book Le Jardin for Monday. Just me, Peter Holm. | Peter Holm | Le Jardin | 1 | Monday | null
Amira Said (555-0102) wants Saffron on Saturday evening for six people. | Amira Said | Saffron | 6 | Saturday | 555-0102
We'll be 12 on Wednesday at Brick Oven. Put it under Dan Fischer. | Dan Fischer | Brick Oven | 12 | Wednesday | null
Reservation: Thursday / Olive Tree / 3 guests / Yuki Mori / 555-0199 | Yuki Mori | Olive Tree | 3 | Thursday | 555-0199
Hello Blue Door, Carla Nunes here, five covers for Saturday please. | Carla Nunes | Blue Door | 5 | Saturday | null
You can reach Ivan Petrov on 555-0133 about his Friday table for 8 at Fjord. | Ivan Petrov | Fjord | 8 | Friday | 555-0133
Seven colleagues are going to Smokehouse on Tuesday; Ruth Adler made the booking. | Ruth Adler | Smokehouse | 7 | Tuesday | null
"""
CARS = """
For sale: 2017 Toyota Corolla, silver, 84,000 km. | Toyota | Corolla | 2017 | 84000 | silver
My red Mazda MX-5 from 2009 has done 132000 kilometres and must go. | Mazda | MX-5 | 2009 | 132000 | red
Only 9,500 km! Kia Niro, built 2023, in white. | Kia | Niro | 2023 | 9500 | white
Ford Focus / black / 2014 / 171000 km / two owners | Ford | Focus | 2014 | 171000 | black
Selling grandma's green Volvo 240. It's a 1988 with 310,000 km on the clock. | Volvo | 240 | 1988 | 310000 | green
Blue 2020 Skoda Octavia, 61000 km, asking 15900. | Skoda | Octavia | 2020 | 61000 | blue
Anyone want a Peugeot 208? Yellow, first registered in 2021, odometer at 27,300 km. | Peugeot | 208 | 2021 | 27300 | yellow
With 45k km, this grey Honda Civic of 2019 is as good as new. | Honda | Civic | 2019 | 45000 | grey
Year 2012. Colour orange. Renault Clio. 148500 km. | Renault | Clio | 2012 | 148500 | orange
Serviced in 2025, my 2016 Subaru Forester (brown) shows 99,999 km. | Subaru | Forester | 2016 | 99999 | brown
"""
EXAMPLES = [
    (schema, text, dict(zip(schema.model_fields, values, strict=True)))
    for schema, lines in ((JobOffer, JOBS), (Invoice, INVOICES), (Booking, BOOKINGS), (CarAdvert, CARS))
    for text, *values in (line.split(" | ") for line in lines.strip().splitlines())
]
